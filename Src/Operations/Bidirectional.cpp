module;

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <string_view>

#include "Common/Format.h"
#include "Kernels/Bidirectional/Bidirectional.h"

module Keel.Operations;

import Keel.Kernels;
import :Support;

namespace keel {
namespace {

std::int32_t checkedReach(const NodeSetup& node, std::optional<std::int64_t> keys) {
    constexpr std::int64_t all = std::numeric_limits<std::int32_t>::max();
    if (keys && *keys < 0) node.refuse(formatted("expected a reach of zero keys or more, found {}", *keys));
    return static_cast<std::int32_t>(std::min(keys.value_or(all), all));
}

int checkedBiasReach(const NodeSetup& node, const Value& bias, DType type, int heads) {
    const std::int64_t reach = std::min<std::int64_t>(bias.shape().rows() / 2, kernels::maxBiasReach);
    node.require("the distance bias", bias, type, {2 * reach + 1, heads});
    return static_cast<int>(reach);
}

/// All but the addresses.
kernels::BidirectionalProblem checkedSizes(const NodeSetup& node, const Value& qkv, const Value& offsets,
                                           const BidirectionalOptions& options) {
    const auto& [heads, headSize, scale, keysBefore, keysAfter, distanceBias] = options;
    if (heads <= 0 || headSize <= 0 || headSize > kernels::maxHeadSize) {
        node.refuse(
            formatted("expected heads of size 1 to {}, found {} of size {}", kernels::maxHeadSize, heads, headSize));
    }
    if (scale && !(*scale > 0)) node.refuse(formatted("expected a scale above zero, found {}", *scale));
    requireRows(node, "qkv", qkv);
    const TensorShape& shape = qkv.shape();
    node.require("qkv", qkv, qkv.type(), shape.withWidth(std::int64_t{3} * heads * headSize));
    if (std::max(shape.rows(), shape.width()) > std::numeric_limits<std::int32_t>::max()) {
        node.refuse(formatted("expected rows and a width that fit int32, found {}", toString(shape)));
    }
    return {.type = qkv.type(),
            .rows = shape.rows(),
            .sequences = countSequences(node, offsets),
            .heads = heads,
            .headSize = headSize,
            .scale = scale.value_or(1 / std::sqrt(static_cast<float>(headSize))),
            .keysBefore = checkedReach(node, keysBefore),
            .keysAfter = checkedReach(node, keysAfter),
            .biasReach = distanceBias ? checkedBiasReach(node, *distanceBias, qkv.type(), heads) : 0};
}

}  // namespace

Value bidirectionalAttention(const Value& qkv, std::string_view name, const Value& offsets,
                             const BidirectionalOptions& options) {
    return addNode(qkv, name, [&](NodeSetup& node) -> Launch {
        const kernels::BidirectionalProblem sizes = checkedSizes(node, qkv, offsets, options);
        return [sizes, in = node.read(qkv), bounds = node.read(offsets), bias = node.read(options.distanceBias),
                y = node.output(sizes.type, qkv.shape().withWidth(sizes.yWidth()))](const LaunchContext& at) {
            kernels::BidirectionalProblem problem = sizes;
            problem.qkv = at[in];
            problem.offsets = at.as<std::int32_t>(bounds);
            problem.distanceBias = at[bias];
            problem.y = at[y];
            kernels::run(at.context(), problem);
        };
    });
}

}  // namespace keel
