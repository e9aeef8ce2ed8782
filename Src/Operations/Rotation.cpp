// Rotary embeddings and the norms of heads, with their gradients.
module;

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <numbers>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "Common/Format.h"
#include "Kernels/Bidirectional/QkvRotation.h"

module Keel.Operations;

import Keel.Kernels;
import :Heads;
import :Rules;
import :Support;

namespace keel {
namespace {

/// How much of a pair's frequency YaRN scales. The blend is linear in the pair's index.
double yarnScaledShare(const Rotary& rotary, int pair, int headSize) {
    const auto pairThatTurns = [&](double times) {
        const double radians = times * 2 * std::numbers::pi;
        return headSize * std::log(static_cast<double>(rotary.originalContext) / radians) /
               (2 * std::log(rotary.theta));
    };
    const double fast = pairThatTurns(rotary.fastTurns);
    const double slow = pairThatTurns(rotary.slowTurns);
    // These bounds, and the width of an empty range, are those that models were trained with.
    const double first = std::max(rotary.blendsWholePairs ? std::floor(fast) : fast, 0.0);
    const double last = std::min(rotary.blendsWholePairs ? std::ceil(slow) : slow, headSize - 1.0);
    return std::clamp((pair - first) / (last == first ? 0.001 : last - first), 0.0, 1.0);
}

double turnsPerPosition(const Rotary& rotary, int pair, int headSize) {
    const double turns = std::pow(rotary.theta, -2.0 * pair / headSize) / (2 * std::numbers::pi);
    if (rotary.scaling == RotaryScaling::None) return turns;
    if (rotary.scaling == RotaryScaling::Linear) return turns / rotary.factor;
    if (rotary.scaling == RotaryScaling::Yarn) {
        return std::lerp(turns, turns / rotary.factor, yarnScaledShare(rotary, pair, headSize));
    }
    const double kept = (static_cast<double>(rotary.originalContext) * turns - rotary.lowFrequencyFactor) /
                        (rotary.highFrequencyFactor - rotary.lowFrequencyFactor);
    return std::lerp(turns / rotary.factor, turns, std::clamp(kept, 0.0, 1.0));
}

/// What a rotation reads besides qkv, as its gradient does too.
class RotationSlots {
public:
    RotationSlots(NodeSetup& node, const Value& qkv, const Value& positions, const AttentionOptions& options,
                  int copies)
        : sizes_{.type = qkv.type(),
                 .rows = qkv.shape().rows(),
                 .heads = options.heads,
                 .kvHeads = options.kvHeads,
                 .headSize = options.headSize,
                 .copies = copies,
                 .magnitude = options.rotary ? checkedMagnitude(node, *options.rotary) : 1,
                 .queryNorm = checkedHeadNorm(node, options.queryNorm),
                 .keyNorm = checkedHeadNorm(node, options.keyNorm)},
          frequencies_(options.rotary ? readFrequencies(node, qkv.graph(), *options.rotary, options.headSize) : Slot{}),
          queryGain_(readHeadGain(node, qkv, options.headSize, options.queryNorm)),
          keyGain_(readHeadGain(node, qkv, options.headSize, options.keyNorm)),
          positions_(node.read(positions)) {}

    std::int64_t yWidth() const { return sizes_.headsInY() * sizes_.headSize; }

    kernels::QkvRotationProblem problem(const LaunchContext& at, Slot qkv, Slot y = {}) const {
        kernels::QkvRotationProblem problem = sizes_;
        problem.qkv = at[qkv];
        problem.positions = at.as<std::int32_t>(positions_);
        problem.frequencies = at.as<std::uint64_t>(frequencies_);
        problem.queryNorm.gain = at[queryGain_];
        problem.keyNorm.gain = at[keyGain_];
        problem.y = at[y];
        return problem;
    }

private:
    kernels::QkvRotationProblem sizes_;
    Slot frequencies_;
    Slot queryGain_;
    Slot keyGain_;
    Slot positions_;
};

void defineRotationGradient(const Value& y, const Value& qkv, const Value& positions, const AttentionOptions& options,
                            int copies) {
    if (!y.needsGradient()) return;
    const auto gainOf = [&](const std::optional<Norm>& norm) {
        return norm ? std::optional{declareNorm(qkv, options.headSize, *norm).gain} : std::nullopt;
    };
    y.graph().defineGradient(y, [=, queryGain = gainOf(options.queryNorm),
                                 keyGain = gainOf(options.keyNorm)](Backward& pass) {
        const Value dy = pass.of(y);
        const bool wantsGains = pass.wants(queryGain) || pass.wants(keyGain);
        const std::vector<Value> gradients = y.graph().add("qkv", [&](NodeSetup& node) -> Launch {
            const std::int64_t rows = qkv.shape().rows();
            const std::int64_t mostShares = targetsCuda(node) ? 2048 : 64;
            const int shares = wantsGains ? static_cast<int>(std::clamp<std::int64_t>(rows, 1, mostShares)) : 0;
            const RotationSlots slots{node, qkv, positions, options, copies};
            // Without a norm, qkv need not be kept.
            const Slot in = queryGain || keyGain ? node.read(qkv) : Slot{};
            const Slot dqkv = node.output(qkv.type(), qkv.shape());
            const Slot dQueryGain = wantsGains ? node.output(DType::F32, {shares, options.headSize}) : Slot{};
            const Slot dKeyGain = wantsGains ? node.output(DType::F32, {shares, options.headSize}) : Slot{};
            const Slot scales = wantsGains && targetsCuda(node)
                                    ? node.scratch(DType::F32, {rows, options.heads + options.kvHeads})
                                    : Slot{};
            return [=, given = node.read(dy)](const LaunchContext& at) {
                kernels::run(at.context(), kernels::QkvRotationGradientProblem{.forward = slots.problem(at, in),
                                                                               .dy = at[given],
                                                                               .dqkv = at[dqkv],
                                                                               .gainShares = shares,
                                                                               .dQueryGain = at.as<float>(dQueryGain),
                                                                               .dKeyGain = at.as<float>(dKeyGain),
                                                                               .scales = at.as<float>(scales)});
            };
        });
        pass.add(qkv, gradients[0]);
        if (queryGain && wantsGains) addSummed(pass, *queryGain, gradients[1]);
        if (keyGain && wantsGains) addSummed(pass, *keyGain, gradients[2]);
    });
}

}  // namespace

float checkedMagnitude(const NodeSetup& node, const Rotary& rotary) {
    if (!std::isfinite(rotary.magnitude) || rotary.magnitude <= 0) {
        node.refuse(formatted("expected a finite rotary magnitude above zero, found {}", rotary.magnitude));
    }
    return static_cast<float>(rotary.magnitude);
}

/// The table is named after what it is made from, so that layers share it.
Slot readFrequencies(NodeSetup& node, Graph graph, const Rotary& rotary, int headSize) {
    if (headSize % 2 != 0) node.refuse(formatted("rotation needs an even head size, found {}", headSize));
    if (rotary.scaling == RotaryScaling::Yarn &&
        !(rotary.theta > 1 && rotary.originalContext > 0 && rotary.fastTurns > 0 && rotary.slowTurns > 0)) {
        node.refuse(formatted(
            "YaRN needs a theta above one, and an original context and turns above zero; found {}, {}, {} and {}",
            rotary.theta, rotary.originalContext, rotary.fastTurns, rotary.slowTurns));
    }
    std::vector<std::uint64_t> frequencies;
    for (int pair = 0; pair < headSize / 2; ++pair) {
        const double turns = turnsPerPosition(rotary, pair, headSize);
        if (!std::isfinite(turns) || turns < 0) node.refuse("the rotary settings give no usable frequencies");
        frequencies.push_back(static_cast<std::uint64_t>(std::ldexp(turns - std::floor(turns), 64)));
    }
    const std::string name = formatted("rotary({}, {}, {}, {}, {}, {}, {}, {}, {}, {})", headSize, rotary.theta,
                                       static_cast<int>(rotary.scaling), rotary.factor, rotary.lowFrequencyFactor,
                                       rotary.highFrequencyFactor, rotary.originalContext, rotary.fastTurns,
                                       rotary.slowTurns, rotary.blendsWholePairs);
    return node.read(graph.constant(name, DType::I64, {headSize / 2}, std::as_bytes(std::span{frequencies})));
}

kernels::HeadNorm checkedHeadNorm(const NodeSetup& node, const std::optional<Norm>& norm) {
    if (!norm) return {};
    if (norm->kind != NormKind::Rms) {
        node.refuse(formatted("expected '{}' to be an RMS norm, found a layer norm", norm->name));
    }
    return {.gainOffset = norm->gainOffset, .epsilon = norm->epsilon};
}

Slot readHeadGain(NodeSetup& node, const Value& qkv, int headSize, const std::optional<Norm>& norm) {
    return norm ? readNorm(node, qkv, headSize, *norm).gain : Slot{};
}

Value prepareHeads(const Value& qkv, const Value& positions, const AttentionOptions& options, KeyHeads keyHeads,
                   std::string_view name) {
    int copies = 1;
    Value y = addNode(qkv, name, [&](NodeSetup& node) -> Launch {
        requireHeads(node, qkv, options.heads, options.kvHeads, options.headSize);
        if (options.headSize % 2 != 0) node.refuse(formatted("expected an even head size, found {}", options.headSize));
        requireIndices(node, "the positions", positions, qkv.shape().rows());
        if (keyHeads == KeyHeads::Repeated) copies = options.heads / options.kvHeads;
        const RotationSlots slots{node, qkv, positions, options, copies};
        return [slots, in = node.read(qkv), out = node.output(qkv.type(), qkv.shape().withWidth(slots.yWidth()))](
                   const LaunchContext& at) { kernels::run(at.context(), slots.problem(at, in, out)); };
    });
    defineRotationGradient(y, qkv, positions, options, copies);
    return y;
}

Value rotate(const Value& x, const Value& positions, int headSize, const Rotary& rotary, std::string_view name) {
    Value y = addNode(x, name, [&](NodeSetup& node) -> Launch {
        const TensorShape& shape = x.shape();
        requireRows(node, "the input", x);
        requireIndices(node, "the positions", positions, shape.rows());
        if (headSize <= 0 || headSize > kernels::maxHeadSize || shape.width() % headSize != 0) {
            node.refuse(formatted("expected whole heads of size up to {}, found size {} in {}", kernels::maxHeadSize,
                                  headSize, toString(shape)));
        }
        const Slot frequencies = readFrequencies(node, x.graph(), rotary, headSize);
        const float magnitude = checkedMagnitude(node, rotary);
        return [=, in = node.read(x), places = node.read(positions),
                out = node.output(x.type(), shape)](const LaunchContext& at) {
            kernels::run(at.context(), kernels::RotaryProblem{.type = x.type(),
                                                              .rows = shape.rows(),
                                                              .heads = static_cast<int>(shape.width() / headSize),
                                                              .headSize = headSize,
                                                              .magnitude = magnitude,
                                                              .x = at[in],
                                                              .positions = at.as<std::int32_t>(places),
                                                              .frequencies = at.as<std::uint64_t>(frequencies),
                                                              .y = at[out]});
        };
    });
    // A row of queries alone, with no norm.
    const AttentionOptions options{static_cast<int>(x.shape().width() / headSize), 0, headSize, {}, rotary};
    defineRotationGradient(y, x, positions, options, 1);
    return y;
}

Value rotateQkv(const Value& qkv, const Value& positions, const AttentionOptions& options, std::string_view name) {
    return prepareHeads(qkv, positions, options, KeyHeads::Repeated, name);
}

}  // namespace keel
