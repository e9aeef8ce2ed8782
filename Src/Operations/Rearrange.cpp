module;

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "Common/Format.h"
#include "Common/Require.h"
#include "Compute/Shapes.h"
#include "Kernels/Copy/Copy.h"

module Keel.Operations;

import Keel.Kernels;
import :Rules;
import :Support;

namespace keel {
namespace {

using kernels::Strides;

/// Elements of a tensor, as a shape walks through them.
struct Side {
    Slot slot;
    Strides strides{};
    std::int64_t first = 0;
};

struct Copy {
    Copy(DType elementType, const TensorShape& shape, const Side& source, const Side& target)
        : type(elementType),
          walk(kernels::Walk<2>::over(shape, {source.strides, target.strides})),
          from(source),
          to(target) {}

    /// Whether it is one stretch of bytes on both sides.
    bool isContiguous() const {
        return walk.steps() == 1 ||
               (walk.steps() > 1 && walk.rank == 1 && walk.last().strides[0] == 1 && walk.last().strides[1] == 1);
    }

    void operator()(const LaunchContext& at) const {
        if (walk.steps() == 0) return;
        const std::byte* const source = at.as<std::byte>(from.slot) + from.first * sizeOf(type);
        std::byte* const target = at.as<std::byte>(to.slot) + to.first * sizeOf(type);
        if (source != target) kernels::run(at.context(), kernels::CopyProblem{type, walk, source, target});
    }

    DType type;
    kernels::Walk<2> walk;
    Side from;
    Side to;
};

Strides denseStrides(const TensorShape& shape) {
    return kernels::stridesOf(shape, shape.rank());
}

/// A node whose result is the elements of x at these strides.
Value addView(const Value& x, const TensorShape& shape, const Strides& strides, std::int64_t first,
              std::string_view name) {
    return addNode(x, name, [&](NodeSetup& node) -> Launch {
        const Side from{node.read(x), strides, first};
        const Copy copy{x.type(), shape, from, {node.output(x.type(), shape), denseStrides(shape)}};
        if (copy.isContiguous()) node.mayOverlay(copy.to.slot, from.slot, first * sizeOf(x.type()));
        node.setTraffic((std::min(x.shape().elements(), shape.elements()) + shape.elements()) * sizeOf(x.type()));
        return copy;
    });
}

/// The gradient of such a node, if it takes no element twice. Those that it left out get zeros.
Value withScatteredGradient(const Value& y, const Value& x, const TensorShape& walked, const Strides& strides,
                            std::int64_t first) {
    return withGradient(y, [=](Backward& pass, const Value& dy) {
        pass.add(x, addNode(dy, "scatter", [&](NodeSetup& node) -> Launch {
                     const Slot dx = node.output(x.type(), x.shape());
                     const Copy copy{x.type(), walked, {node.read(dy), denseStrides(walked)}, {dx, strides, first}};
                     return [=, hasGaps = walked.elements() < x.shape().elements()](const LaunchContext& at) {
                         if (hasGaps) at.context().fillBytes(at[dx], 0, at.memory(dx).size());
                         copy(at);
                     };
                 }));
    });
}

}  // namespace

Value reshape(const Value& x, const TensorShape& shape, std::string_view name) {
    if (shape.elements() != x.shape().elements()) {
        refuse("node '{}': {} has {} elements, and {} would have {}", name, toString(x.shape()), x.shape().elements(),
               toString(shape), shape.elements());
    }
    return withGradient(addView(x, shape, denseStrides(shape), 0, name),
                        [x](Backward& pass, const Value& dy) { pass.add(x, reshape(dy, x.shape())); });
}

Value transpose(const Value& x, const std::vector<int>& order, std::string_view name) {
    const TensorShape& shape = x.shape();
    if (std::ssize(order) != shape.rank()) {
        refuse("node '{}': expected an order of the {} axes of {}, found {}", name, shape.rank(), toString(shape),
               order.size());
    }
    std::vector<int> inverse(order.size(), -1);
    std::vector<std::int64_t> extents;
    Strides strides{};
    for (const int given : order) {
        const int axis = axisOf(name, shape, given);
        require(inverse[axis] < 0, "node '{}': the order has axis {} twice", name, axis);
        inverse[axis] = static_cast<int>(extents.size());
        strides[extents.size()] = denseStrides(shape)[axis];
        extents.push_back(shape[axis]);
    }
    return withGradient(addView(x, TensorShape{extents}, strides, 0, name),
                        [=](Backward& pass, const Value& dy) { pass.add(x, transpose(dy, inverse)); });
}

Value slice(const Value& x, int axis, std::int64_t first, std::int64_t count, std::string_view name) {
    const TensorShape& shape = x.shape();
    axis = axisOf(name, shape, axis);
    if (first < 0 || count < 0 || count > shape[axis] - first) {
        refuse("node '{}': axis {} of {} has no {} places from {} on", name, axis, toString(shape), count, first);
    }
    const Strides strides = denseStrides(shape);
    const Value y = addView(x, withExtent(shape, axis, count), strides, first * strides[axis], name);
    return withScatteredGradient(y, x, y.shape(), strides, first * strides[axis]);
}

Value broadcast(const Value& x, const TensorShape& shape, std::string_view name) {
    if (broadcastOf(x.shape(), shape) != shape) {
        refuse("node '{}': {} does not broadcast to {}", name, toString(x.shape()), toString(shape));
    }
    return withGradient(addView(x, shape, kernels::stridesOf(x.shape(), shape.rank()), 0, name),
                        [x](Backward& pass, const Value& dy) { addSummed(pass, x, dy); });
}

Value concatenate(const std::vector<Value>& parts, int axis, std::string_view name) {
    require(!parts.empty(), "node '{}': expected at least one part", name);
    const DType type = parts.front().type();
    TensorShape shape = parts.front().shape();
    axis = axisOf(name, shape, axis);
    for (const Value& part : std::span{parts}.subspan(1)) {
        const TensorShape& found = part.shape();
        if (part.type() != type || found.rank() != shape.rank() ||
            withExtent(found, axis, 0) != withExtent(shape, axis, 0)) {
            refuse("node '{}': expected parts that differ only along axis {}, found {} {} and {} {}", name, axis,
                   toString(type), toString(parts.front().shape()), toString(part.type()), toString(found));
        }
        shape = withExtent(shape, axis, shape[axis] + found[axis]);
    }

    const Value y = addNode(parts.front(), name, [&](NodeSetup& node) -> Launch {
        Side to{node.output(type, shape), denseStrides(shape)};
        std::vector<Copy> copies;
        for (const Value& part : parts) {
            const Side from{node.read(part), denseStrides(part.shape())};
            copies.emplace_back(type, part.shape(), from, to);
            if (copies.back().isContiguous()) node.mayOverlay(from.slot, to.slot, to.first * sizeOf(type));
            to.first += part.shape()[axis] * to.strides[axis];
        }
        return [copies](const LaunchContext& at) {
            for (const Copy& copy : copies) copy(at);
        };
    });
    return withGradient(y, [=](Backward& pass, const Value& dy) {
        std::int64_t first = 0;
        for (const Value& part : parts) {
            if (pass.wants(part)) pass.add(part, slice(dy, axis, first, part.shape()[axis]));
            first += part.shape()[axis];
        }
    });
}

Value patches(const Value& images, int patchHeight, int patchWidth, std::string_view name) {
    const TensorShape& shape = images.shape();
    requireRows(name, "the images", images);
    if (shape.rank() != 4 || patchHeight <= 0 || patchHeight > shape[2] || patchWidth <= 0 || patchWidth > shape[3]) {
        refuse("node '{}': expected [count, channels, height, width] with room for a patch of {} by {}, found {}", name,
               patchHeight, patchWidth, toString(shape));
    }
    const TensorShape cut{shape[0], shape[2] / patchHeight, shape[3] / patchWidth, shape[1], patchHeight, patchWidth};
    const Strides steps = denseStrides(shape);
    const Strides strides{steps[0], patchHeight * steps[2], patchWidth * steps[3], steps[1], steps[2], steps[3]};
    const Value rows = addNode(images, name, [&](NodeSetup& node) -> Launch {
        const Slot y = node.output(images.type(), {cut[0] * cut[1] * cut[2], cut[3] * cut[4] * cut[5]});
        return Copy{images.type(), cut, {node.read(images), strides}, {y, denseStrides(cut)}};
    });
    return withScatteredGradient(rows, images, cut, strides, 0);
}

}  // namespace keel
