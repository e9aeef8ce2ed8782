// Where a window lies in its images, and pooling under it.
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
#include "Kernels/Convolution/WindowPool.h"

module Keel.Operations;

import Keel.Kernels;
import :Support;
import :Windows;

namespace keel {
namespace {

using kernels::SlidingWindow;
using kernels::windowLimit;

void requireImages(std::string_view node, const Value& x) {
    const std::span extents = x.shape().extents();
    if (isFloating(x.type()) && (extents.size() == 3 || extents.size() == 4) &&
        std::ranges::min(extents.subspan(1)) > 0)
        return;
    refuse("node '{}': expected signals of three axes or images of four, in fp32, bf16 or fp16; found {} {}", node,
           toString(x.type()), toString(x.shape()));
}

/// For the side of the options that is called `axis`.
kernels::WindowAxis checkedAxis(std::string_view node, std::int64_t inputs, const ConvolutionOptions& options,
                                int Sides::* axis) {
    const int size = options.size.*axis;
    const int stride = options.stride.*axis;
    const int padding = options.padding.*axis;
    const int dilation = options.dilation.*axis;
    require(
        std::min({size, stride, dilation}) > 0 && padding >= 0,
        "node '{}': expected a size, a stride and a dilation of one or more, and no negative padding; found {}, {}, "
        "{} and {}",
        node, size, stride, dilation, padding);
    const std::int64_t padded = inputs + 2 * std::int64_t{padding};
    const std::int64_t span = std::int64_t{size - 1} * dilation + 1;
    require(padded <= windowLimit, "node '{}': a padded side is past 2^30", node);
    require(span <= padded, "node '{}': a window that spans {} does not fit a side of {}, padding included", node, span,
            padded);
    return {static_cast<int>(inputs), static_cast<int>((padded - span) / stride + 1), size, stride, padding, dilation};
}

Value poolGradient(const Value& x, const kernels::WindowPoolProblem& sizes, const Value& dy) {
    return addNode(x, "input", [&](NodeSetup& node) -> Launch {
        requireFewPixels(node, sizes.window);
        return [sizes, values = sizes.averages ? Slot{} : node.read(x),
                winners = sizes.averages ? Slot{} : node.scratch(DType::I32, dy.shape()), in = node.read(dy),
                dx = node.output(x.type(), x.shape())](const LaunchContext& at) {
            kernels::WindowPoolGradientProblem problem{sizes, at.as<std::int32_t>(winners), at[in], at[dx]};
            problem.forward.x = at[values];
            kernels::run(at.context(), problem);
        };
    });
}

Value poolWindows(const Value& x, const WindowOptions& options, bool averages, std::string_view name) {
    const SlidingWindow window = checkedWindow(
        name, x, {.size = options.size, .stride = options.stride.value_or(options.size), .padding = options.padding});
    for (const kernels::WindowAxis& axis : {window.down, window.across}) {
        require(axis.padding <= axis.size / 2, "node '{}': a padding of {} is more than half of a size of {}", name,
                axis.padding, axis.size);
    }
    const Value y = addNode(x, name, [&](NodeSetup& node) -> Launch {
        return [window, averages, type = x.type(), in = node.read(x),
                out = node.output(x.type(), resultShape(x, window, window.channels))](const LaunchContext& at) {
            kernels::run(at.context(), kernels::WindowPoolProblem{type, window, averages, at[in], at[out]});
        };
    });
    x.graph().defineGradient(
        y, [=](Backward& pass) { pass.add(x, poolGradient(x, {x.type(), window, averages}, pass.of(y))); });
    return y;
}

}  // namespace

SlidingWindow checkedWindow(std::string_view node, const Value& x, const ConvolutionOptions& options) {
    requireImages(node, x);
    const TensorShape& shape = x.shape();
    const std::span sides = shape.extents().subspan(options.channelsFirst ? 2 : 1, shape.rank() - 2);
    const std::int64_t channels = options.channelsFirst ? shape[1] : shape.width();
    for (const Sides& pair : {options.size, options.stride, options.padding, options.dilation}) {
        require(sides.size() == 2 || pair.height == pair.width,
                "node '{}': a signal has one axis to slide along, found a pair of {} and {}", node, pair.height,
                pair.width);
    }
    const auto down = sides.size() == 2 ? checkedAxis(node, sides[0], options, &Sides::height) : kernels::WindowAxis{};
    const auto across = checkedAxis(node, sides.back(), options, &Sides::width);
    const std::int64_t pixels = std::int64_t{down.inputs + 2 * down.padding} * (across.inputs + 2 * across.padding);
    require(channels <= windowLimit / pixels, "node '{}': a padded image has more than 2^30 elements", node);
    require(shape[0] <= windowLimit / down.outputs / across.outputs, "node '{}': the result has more than 2^30 pixels",
            node);
    return {static_cast<int>(shape[0]), static_cast<int>(channels), down, across, options.channelsFirst};
}

TensorShape resultShape(const Value& x, const SlidingWindow& window, std::int64_t features) {
    if (x.shape().rank() == 3) return {window.images, window.across.outputs, features};
    return {window.images, window.down.outputs, window.across.outputs, features};
}

void requireFewPixels(const NodeSetup& node, const SlidingWindow& window) {
    if (window.pixels() > windowLimit) node.refuse("the input has more than 2^30 pixels");
}

Value maxPool(const Value& x, const WindowOptions& options, std::string_view name) {
    return poolWindows(x, options, false, name);
}

Value averagePool(const Value& x, const WindowOptions& options, std::string_view name) {
    return poolWindows(x, options, true, name);
}

Value globalPool(const Value& x, Pooling pooling, std::string_view name) {
    const SlidingWindow window = checkedWindow(name, x, {});
    const int places = window.down.inputs * window.across.inputs;
    if (window.images == 0) return reshape(x, {0, window.channels}, name);
    std::vector<std::int32_t> offsets(window.images + 1);
    for (int image = 0; image <= window.images; ++image) offsets[image] = image * places;

    Graph graph = x.graph();
    const detail::GraphRollback rollback{graph};
    const Value bounds = graph.constant(formatted("offsets({} x {})", window.images, places), DType::I32,
                                        {std::ssize(offsets)}, std::as_bytes(std::span{offsets}));
    return pool(x, bounds, {.poolings = {pooling}}, name);
}

}  // namespace keel
