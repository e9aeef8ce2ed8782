// Attention with no cache, causal or not, and its gradient.
module;

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "Common/Format.h"
#include "Kernels/AttentionGradient/AttentionGradient.h"
#include "Kernels/Bidirectional/Bidirectional.h"

module Keel.Operations;

import Keel.Kernels;
import :Heads;
import :Rules;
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
                                           const BidirectionalOptions& options, int kvHeads) {
    const auto& [heads, headSize, scale, keysBefore, keysAfter, distanceBias] = options;
    if (heads <= 0 || headSize <= 0 || headSize > kernels::maxHeadSize) {
        node.refuse(
            formatted("expected heads of size 1 to {}, found {} of size {}", kernels::maxHeadSize, heads, headSize));
    }
    if (scale && !(*scale > 0)) node.refuse(formatted("expected a scale above zero, found {}", *scale));
    requireRows(node, "qkv", qkv);
    const TensorShape& shape = qkv.shape();
    node.require("qkv", qkv, qkv.type(), shape.withWidth((heads + std::int64_t{2} * kvHeads) * headSize));
    if (std::max(shape.rows(), shape.width()) > std::numeric_limits<std::int32_t>::max()) {
        node.refuse(formatted("expected rows and a width that fit int32, found {}", toString(shape)));
    }
    return {.type = qkv.type(),
            .rows = shape.rows(),
            .sequences = countSequences(node, offsets),
            .heads = heads,
            .kvHeads = kvHeads,
            .headSize = headSize,
            .scale = scale.value_or(1 / std::sqrt(static_cast<float>(headSize))),
            .keysBefore = checkedReach(node, keysBefore),
            .keysAfter = checkedReach(node, keysAfter),
            .biasReach = distanceBias ? checkedBiasReach(node, *distanceBias, qkv.type(), heads) : 0};
}

/// What attention reads and writes, all of which its gradient reads.
struct AttentionSlots {
    kernels::BidirectionalProblem sizes;
    Slot qkv;
    Slot offsets;
    Slot bias;
    Slot sinks;
    Slot y;
    Slot logSumExp;

    kernels::BidirectionalProblem problem(const LaunchContext& at) const {
        kernels::BidirectionalProblem problem = sizes;
        problem.qkv = at[qkv];
        problem.offsets = at.as<std::int32_t>(offsets);
        problem.distanceBias = at[bias];
        problem.sinks = at[sinks];
        problem.y = at[y];
        problem.logSumExp = at.as<float>(logSumExp);
        return problem;
    }
};

struct AttentionRule {
    kernels::BidirectionalProblem sizes;
    Value qkv;
    Value offsets;
    std::optional<Value> bias;
    std::optional<Value> sinks;
    Value y;
    Value logSumExp;

    void operator()(Backward& pass) const {
        const Value dy = pass.of(y);
        const int shares = pass.wants(bias) ? static_cast<int>(std::clamp<std::int64_t>(sizes.rows / 64, 1, 64)) : 0;
        const std::vector<Value> gradients = y.graph().add("qkv", [&](NodeSetup& node) -> Launch {
            const AttentionSlots slots{
                sizes,        node.read(qkv),      node.read(offsets), node.read(bias), node.read(sinks),
                node.read(y), node.read(logSumExp)};
            const Slot dqkv = node.output(qkv.type(), qkv.shape());
            const Slot dBias =
                shares > 0 ? node.output(DType::F32, {shares, 2 * sizes.biasReach + 1, sizes.heads}) : Slot{};
            const Slot dSinks = pass.wants(sinks) ? node.output(DType::F32, {sizes.heads}) : Slot{};
            const Slot deltas = node.scratch(DType::F32, logSumExp.shape());
            const Slot tickets = targetsCuda(node) ? node.scratch(DType::I32, {2}) : Slot{};
            return [=, given = node.read(dy)](const LaunchContext& at) {
                kernels::run(at.context(), kernels::AttentionGradientProblem{.forward = slots.problem(at),
                                                                             .dy = at[given],
                                                                             .dqkv = at[dqkv],
                                                                             .biasShares = shares,
                                                                             .dBias = at.as<float>(dBias),
                                                                             .dSinks = at.as<float>(dSinks),
                                                                             .deltas = at.as<float>(deltas),
                                                                             .tickets = at.as<std::uint32_t>(tickets)});
            };
        });
        pass.add(qkv, gradients[0]);
        if (bias && shares > 0) addSummed(pass, *bias, gradients[1]);
        if (sinks && pass.wants(sinks)) pass.add(*sinks, gradients.back());
    }
};

/// What joins the scores.
struct ScoreTerms {
    std::optional<Value> bias;
    std::optional<Value> sinks;
};

/// `checked` gives the sizes, and may declare the terms.
Value attendWithoutCache(const Value& qkv, std::string_view name, const Value& offsets,
                         const std::function<kernels::BidirectionalProblem(const NodeSetup&, ScoreTerms&)>& checked) {
    Graph graph = qkv.graph();
    AttentionSlots slots;
    ScoreTerms terms;
    const std::vector<Value> outputs = graph.add(name, [&](NodeSetup& node) -> Launch {
        const kernels::BidirectionalProblem sizes = checked(node, terms);
        const auto& [bias, sinks] = terms;
        slots = {sizes,           node.read(qkv),   node.read(offsets),
                 node.read(bias), node.read(sinks), node.output(sizes.type, qkv.shape().withWidth(sizes.yWidth()))};
        if (qkv.needsGradient() || (bias && bias->needsGradient()) || (sinks && sinks->needsGradient()))
            slots.logSumExp = node.output(DType::F32, {sizes.heads, sizes.rows});
        return [slots](const LaunchContext& at) { kernels::run(at.context(), slots.problem(at)); };
    });
    if (outputs.size() > 1) {
        graph.defineNoGradient(outputs[1]);
        graph.defineGradient(outputs[0],
                             AttentionRule{slots.sizes, qkv, offsets, terms.bias, terms.sinks, outputs[0], outputs[1]});
    }
    return outputs[0];
}

}  // namespace

Value bidirectionalAttention(const Value& qkv, std::string_view name, const Value& offsets,
                             const BidirectionalOptions& options) {
    return attendWithoutCache(qkv, name, offsets, [&](const NodeSetup& node, ScoreTerms& terms) {
        terms.bias = options.distanceBias;
        return checkedSizes(node, qkv, offsets, options, options.heads);
    });
}

Value causalAttention(const Value& qkv, std::string_view name, const Value& positions, const Value& offsets,
                      const AttentionOptions& options) {
    const Graph graph = qkv.graph();
    const detail::GraphRollback rollback{graph};
    const Value ready =
        options.rotary || options.queryNorm || options.valueNormEpsilon
            ? prepareHeads(qkv, positions, offsets, options, KeyHeads::Grouped, std::string{name} + ".rotate")
            : qkv;
    return attendWithoutCache(ready, name, offsets, [&](const NodeSetup& node, ScoreTerms& terms) {
        requireOptions(node, qkv, options);
        requireIndices(node, "the positions", positions, qkv.shape().rows());
        const auto keysBefore = options.window ? std::optional{*options.window - 1} : std::nullopt;
        const auto [scale, tanhScale] = scoreScalesOf(options);
        kernels::BidirectionalProblem sizes = checkedSizes(
            node, ready, offsets, {options.heads, options.headSize, scale, keysBefore, 0}, options.kvHeads);
        sizes.tanhScale = tanhScale;
        terms.sinks = declareSinks(qkv, options);
        return sizes;
    });
}

}  // namespace keel
