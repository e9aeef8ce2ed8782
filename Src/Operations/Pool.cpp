module;

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "Common/Format.h"
#include "Kernels/Pool/Pool.h"

module Keel.Operations;

import Keel.Kernels;
import :Support;

namespace keel {

Value pool(const Value& x, const Value& offsets, const PoolOptions& options, std::string_view name) {
    return addNode(x, name, [&](NodeSetup& node) -> Launch {
        requireRows(node, "the input", x);
        if (options.poolings.empty() || options.poolings.size() > kernels::maxPoolings) {
            node.refuse(
                formatted("expected 1 to {} poolings, found {}", kernels::maxPoolings, options.poolings.size()));
        }
        kernels::PoolProblem sizes{.type = x.type(),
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
}

}  // namespace keel
