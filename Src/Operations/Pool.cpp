module;

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "Common/Format.h"
#include "Kernels/Pool/Pool.h"

module Keel.Operations;

import Keel.Kernels;
import :Rules;
import :Support;

namespace keel {
namespace {

Value poolGradient(const kernels::PoolProblem& sizes, const Value& x, const Value& offsets, const PoolOptions& options,
                   const Value& dy) {
    const bool needsInput = std::ranges::count(options.poolings, Pooling::Max) > 0;
    return addNode(x, "pool", [&](NodeSetup& node) -> Launch {
        return [sizes, in = needsInput ? node.read(x) : Slot{}, bounds = node.read(offsets),
                skipped = node.read(options.skipped), given = node.read(dy),
                dx = node.output(x.type(), x.shape())](const LaunchContext& at) {
            kernels::PoolGradientProblem problem{sizes, at[given], at[dx]};
            problem.forward.x = at[in];
            problem.forward.offsets = at.as<std::int32_t>(bounds);
            problem.forward.skipped = at.as<std::int32_t>(skipped);
            at.context().fillBytes(at[dx], 0, at.memory(dx).size());
            kernels::run(at.context(), problem);
        };
    });
}

/// The gradient needs the length, so here the general operations divide by it.
Value poolToUnitLength(const Value& x, const Value& offsets, const PoolOptions& options, const std::string& name) {
    const Value pooled = pool(x, offsets, {options.poolings, false, true, options.skipped}, name);
    const Value squares =
        reduce(binary(pooled, Binary::Power, 2, name + ".squares"), Reduction::Sum, {{-1}, true}, name + ".sum");
    const Value bounded =
        binary(squares, Binary::Max, kernels::shortestLength * kernels::shortestLength, name + ".max");
    const Value y = binary(pooled, Binary::Multiply, unary(bounded, Unary::Rsqrt, name + ".scale"), name + ".unit");
    return options.fp32Output ? y : cast(y, x.type(), name + ".cast");
}

}  // namespace

Value pool(const Value& x, const Value& offsets, const PoolOptions& options, std::string_view name) {
    if (options.unitLength && x.needsGradient()) return poolToUnitLength(x, offsets, options, std::string{name});
    kernels::PoolProblem sizes;
    const Value pooled = addNode(x, name, [&](NodeSetup& node) -> Launch {
        requireRows(node, "the input", x);
        if (options.poolings.empty() || options.poolings.size() > kernels::maxPoolings) {
            node.refuse(
                formatted("expected 1 to {} poolings, found {}", kernels::maxPoolings, options.poolings.size()));
        }
        sizes = {.type = x.type(),
                 .outputType = options.fp32Output ? DType::F32 : x.type(),
                 .rows = x.shape().rows(),
                 .sequences = countSequences(node, offsets),
                 .width = x.shape().width(),
                 .poolingCount = static_cast<int>(options.poolings.size()),
                 .unitLength = options.unitLength};
        if (options.skipped) requireIndices(node, "the skipped rows", *options.skipped, sizes.sequences);
        std::ranges::copy(options.poolings, sizes.poolings);
        return [sizes, in = node.read(x), bounds = node.read(offsets), skipped = node.read(options.skipped),
                y = node.output(sizes.outputType, {sizes.sequences, sizes.poolingCount * sizes.width})](
                   const LaunchContext& at) {
            kernels::PoolProblem problem = sizes;
            problem.x = at[in];
            problem.offsets = at.as<std::int32_t>(bounds);
            problem.skipped = at.as<std::int32_t>(skipped);
            problem.y = at[y];
            kernels::run(at.context(), problem);
        };
    });
    return withGradient(
        pooled, [=](Backward& pass, const Value& dy) { pass.add(x, poolGradient(sizes, x, offsets, options, dy)); });
}

}  // namespace keel
