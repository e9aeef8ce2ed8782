module;

#include <algorithm>
#include <cstdint>
#include <functional>
#include <limits>
#include <numeric>
#include <string>
#include <string_view>
#include <vector>

#include "Common/Format.h"
#include "Common/Require.h"
#include "Kernels/Reduce/Reduce.h"
#include "Kernels/TopK/TopK.h"

module Keel.Operations;

import Keel.Kernels;
import :Rules;
import :Support;

namespace keel {
namespace {

/// Neighbouring axes that are all reduced, or all kept.
struct AxisGroup {
    std::int64_t extent;
    bool isReduced;
};

std::vector<AxisGroup> groupsOf(const TensorShape& shape, const std::vector<bool>& isReduced) {
    // With no other to reduce, the first gives a pass that only converts.
    std::vector<AxisGroup> groups{{1, true}};
    for (int axis = 0; axis < shape.rank(); ++axis) {
        if (shape[axis] == 1) continue;
        if (groups.back().isReduced != isReduced[axis]) groups.push_back({1, isReduced[axis]});
        groups.back().extent *= shape[axis];
    }
    return groups;
}

/// Each pass reduces the longest group that is left, which leaves the least for the next. All but their addresses.
std::vector<kernels::ReduceProblem> passesFor(std::vector<AxisGroup> groups, Reduction reduction) {
    const auto workOf = [](const AxisGroup& group) { return group.isReduced && group.extent != 1 ? group.extent : -1; };
    const auto times = [](std::int64_t product, const AxisGroup& group) { return product * group.extent; };
    std::vector<kernels::ReduceProblem> passes;
    for (;;) {
        const auto longest = std::ranges::max_element(groups, {}, workOf);
        if (workOf(*longest) < 0 && !passes.empty()) return passes;
        kernels::ReduceProblem pass{.reduction = reduction,
                                    .outer = std::accumulate(groups.begin(), longest, std::int64_t{1}, times),
                                    .length = longest->extent,
                                    .inner = std::accumulate(longest + 1, groups.end(), std::int64_t{1}, times)};
        longest->extent = pass.splits = pass.usefulSplits();
        passes.push_back(pass);
    }
}

TensorShape shapeWithout(const TensorShape& shape, const std::vector<bool>& isReduced, bool keepAxes) {
    std::vector<std::int64_t> extents;
    for (int axis = 0; axis < shape.rank(); ++axis) {
        if (keepAxes || !isReduced[axis]) extents.push_back(isReduced[axis] ? 1 : shape[axis]);
    }
    return TensorShape{extents};
}

/// Its outputs are the values, if they are wanted, and the indices.
std::vector<Value> addSelection(const Value& x, std::int64_t k, const TensorShape& shape, bool withValues,
                                std::string_view name) {
    return x.graph().add(name, [&](NodeSetup& node) -> Launch {
        const kernels::TopKProblem sizes{x.type(), x.shape().rows(), x.shape().width(), k};
        if (sizes.width > std::numeric_limits<std::int32_t>::max()) {
            node.refuse(formatted("int32 cannot index {} elements", sizes.width));
        }
        const Slot values = withValues ? node.output(x.type(), shape) : Slot{};
        const Slot scratch = targetsCuda(node) ? Slot{} : node.scratch(DType::U64, shape);
        return [=, in = node.read(x), indices = node.output(DType::I32, shape)](const LaunchContext& at) {
            kernels::TopKProblem problem = sizes;
            problem.x = at[in];
            problem.values = at[values];
            problem.indices = at.as<std::int32_t>(indices);
            problem.scratch = at.as<kernels::TopKey>(scratch);
            kernels::run(at.context(), problem);
        };
    });
}

/// `kept` is the result's shape with the reduced axes left in.
Value reductionGradient(const Value& x, const Value& y, const Value& dy, Reduction reduction,
                        const std::vector<int>& axes, const TensorShape& kept) {
    const Value given = reshape(dy, kept);
    if (reduction == Reduction::Sum) return broadcast(inType(given, gradientTypeOf(x)), x.shape());
    if (reduction == Reduction::Mean) {
        const std::int64_t terms = x.shape().elements() / std::max<std::int64_t>(kept.elements(), 1);
        return broadcast(inType(given / static_cast<double>(terms), gradientTypeOf(x)), x.shape());
    }
    // Equal winners share it.
    const Value wins = binary(x, Binary::Equal, inType(reshape(y, kept), x.type()));
    const Value winners = reduce(wins, Reduction::Sum, {axes, true, true});
    return wins * inType(inType(given, DType::F32) / winners, x.type());
}

Value selectionGradient(const Value& x, const Value& indices, const Value& dy) {
    return addNode(x, "scatter", [&](NodeSetup& node) -> Launch {
        return [=, given = node.read(dy), places = node.read(indices),
                dx = node.output(x.type(), x.shape())](const LaunchContext& at) {
            at.context().fillBytes(at[dx], 0, at.memory(dx).size());
            kernels::run(at.context(),
                         kernels::TopKGradientProblem{x.type(), x.shape().rows(), x.shape().width(), dy.shape().width(),
                                                      at[given], at.as<std::int32_t>(places), at[dx]});
        };
    });
}

}  // namespace

Value reduce(const Value& x, Reduction reduction, const ReduceOptions& options, std::string_view name) {
    const TensorShape& shape = x.shape();
    std::vector<bool> isReduced(shape.rank(), options.axes.empty());
    const Value y = addNode(x, name, [&](NodeSetup& node) -> Launch {
        requireFloating(node, "the input", x);
        for (const int given : options.axes) {
            const int axis = axisOf(name, shape, given);
            if (isReduced[axis]) node.refuse(formatted("axis {} is named twice", axis));
            isReduced[axis] = true;
        }
        std::int64_t terms = 1;
        for (int axis = 0; axis < shape.rank(); ++axis) terms *= isReduced[axis] ? shape[axis] : 1;
        if (terms == 0 && reduction != Reduction::Sum) {
            node.refuse(formatted("only a sum can reduce an empty axis, as {} has", toString(shape)));
        }

        std::vector<kernels::ReduceProblem> passes = passesFor(groupsOf(shape, isReduced), reduction);
        passes.front().type = x.type();
        passes.back().outputType = options.fp32Output ? DType::F32 : x.type();
        if (reduction == Reduction::Mean) passes.back().divisor = static_cast<float>(terms);
        std::vector<Slot> slots{node.read(x)};
        for (const kernels::ReduceProblem& pass : passes) {
            slots.push_back(&pass == &passes.back()
                                ? node.output(pass.outputType, shapeWithout(shape, isReduced, options.keepAxes))
                                : node.scratch(DType::F32, {pass.outer, pass.splits, pass.inner}));
        }
        return [passes, slots](const LaunchContext& at) {
            auto slot = slots.begin();
            for (kernels::ReduceProblem pass : passes) {
                pass.x = at[*slot];
                pass.y = at[*++slot];
                kernels::run(at.context(), pass);
            }
        };
    });
    return withGradient(y, [=, kept = shapeWithout(shape, isReduced, true)](Backward& pass, const Value& dy) {
        pass.add(x, reductionGradient(x, y, dy, reduction, options.axes, kept));
    });
}

TopK topK(const Value& x, std::int64_t k, std::string_view name) {
    requireRows(name, "the input", x);
    require(k >= 1 && k <= x.shape().width(), "node '{}': expected a k from 1 to {}, found {}", name, x.shape().width(),
            k);
    const std::vector<Value> results = addSelection(x, k, x.shape().withWidth(k), true, name);
    const Value& indices = results[1];
    const auto rule = [x, indices](Backward& pass, const Value& dy) { pass.add(x, selectionGradient(x, indices, dy)); };
    return {withGradient(results[0], rule), indices};
}

Value argMax(const Value& x, int axis, std::string_view name) {
    const TensorShape& shape = x.shape();
    axis = axisOf(name, shape, axis);
    if (!isFloating(x.type()) || shape[axis] == 0) {
        refuse("node '{}': expected fp32, bf16 or fp16 with elements along axis {}, found {} {}", name, axis,
               toString(x.type()), toString(shape));
    }
    std::vector<bool> isReduced(shape.rank());
    isReduced[axis] = true;
    std::vector<int> order(shape.rank());
    std::iota(order.begin(), order.end(), 0);
    std::rotate(order.begin() + axis, order.begin() + axis + 1, order.end());

    const detail::GraphRollback rollback{x.graph()};
    const Value rows = axis == shape.rank() - 1 ? x : transpose(x, order, std::string{name} + ".rows");
    return addSelection(rows, 1, shapeWithout(shape, isReduced, false), false, name).front();
}

}  // namespace keel
