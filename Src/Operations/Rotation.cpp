// Rotary embeddings and the norms of heads, with their gradients.
module;

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "Common/Format.h"
#include "Kernels/Attention/Attention.h"
#include "Kernels/Bidirectional/QkvRotation.h"

module Keel.Operations;

import Keel.Kernels;
import :Heads;
import :Rules;
import :Support;

namespace keel {
namespace {

/// What a rotation reads besides qkv.
struct RotationInputs {
    Value positions;
    std::optional<Value> offsets;  ///< Only LongRoPE needs them.
    AttentionOptions options;
    int copies = 1;
};

/// Its gradient has these slots too.
class RotationSlots {
public:
    RotationSlots(NodeSetup& node, const Value& qkv, const RotationInputs& inputs)
        : sizes_{.type = qkv.type(),
                 .rows = qkv.shape().rows(),
                 .heads = inputs.options.heads,
                 .kvHeads = inputs.options.kvHeads,
                 .headSize = inputs.options.headSize,
                 .copies = inputs.copies,
                 .sequences = inputs.offsets ? countSequences(node, *inputs.offsets) : 0},
          rotary_(node, qkv.graph(), inputs.options.rotary, inputs.options.headSize),
          norms_(node, qkv, inputs.options),
          positions_(node.read(inputs.positions)),
          offsets_(node.read(inputs.offsets)) {}

    std::int64_t yWidth() const { return sizes_.headsInY() * sizes_.headSize; }

    kernels::QkvRotationProblem problem(const LaunchContext& at, Slot qkv, Slot y = {}) const {
        kernels::QkvRotationProblem problem = sizes_;
        problem.qkv = at[qkv];
        problem.positions = at.as<std::int32_t>(positions_);
        problem.rotation = rotary_.at(at);
        problem.offsets = at.as<std::int32_t>(offsets_);
        problem.queryNorm = norms_.ofQueries(at);
        problem.keyNorm = norms_.ofKeys(at);
        problem.valueNorm = norms_.ofValues();
        problem.y = at[y];
        return problem;
    }

private:
    kernels::QkvRotationProblem sizes_;
    RotaryTable rotary_;
    HeadNorms norms_;
    Slot positions_;
    Slot offsets_;
};

void defineRotationGradient(const Value& y, const Value& qkv, const RotationInputs& inputs) {
    if (!y.needsGradient()) return;
    const AttentionOptions& options = inputs.options;
    const int headSize = options.headSize;
    const int headsWithGains = options.heads + options.kvHeads;
    const auto gainOf = [&](const std::optional<Norm>& norm) {
        return norm ? std::optional{declareNorm(qkv, headSize, *norm).gain} : std::nullopt;
    };
    y.graph().defineGradient(y, [=, queryGain = gainOf(options.queryNorm),
                                 keyGain = gainOf(options.keyNorm)](Backward& pass) {
        const Value dy = pass.of(y);
        const bool wantsGains = pass.wants(queryGain) || pass.wants(keyGain);
        const std::vector<Value> gradients = y.graph().add("qkv", [&](NodeSetup& node) -> Launch {
            const std::int64_t rows = qkv.shape().rows();
            const std::int64_t mostShares = targetsCuda(node) ? 2048 : 64;
            const int shares = wantsGains ? static_cast<int>(std::clamp<std::int64_t>(rows, 1, mostShares)) : 0;
            const RotationSlots slots{node, qkv, inputs};
            // Without a norm, qkv need not be kept.
            const Slot in = queryGain || keyGain ? node.read(qkv) : Slot{};
            const Slot dqkv = node.output(qkv.type(), qkv.shape());
            const Slot dQueryGain = wantsGains ? node.output(DType::F32, {shares, headSize}) : Slot{};
            const Slot dKeyGain = wantsGains ? node.output(DType::F32, {shares, headSize}) : Slot{};
            const Slot scales =
                wantsGains && targetsCuda(node) ? node.scratch(DType::F32, {rows, headsWithGains}) : Slot{};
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

kernels::HeadNorm checkedHeadNorm(const NodeSetup& node, const std::optional<Norm>& norm) {
    if (!norm) return {};
    if (norm->kind != NormKind::Rms) {
        node.refuse(formatted("expected '{}' to be an RMS norm, found a layer norm", norm->name));
    }
    return {.gainOffset = norm->gainOffset, .epsilon = norm->epsilon};
}

void refuseLongRope(const NodeSetup& node, const std::optional<Rotary>& rotary) {
    if (usesLongRope(rotary)) node.refuse("LongRoPE needs the sequences' lengths, which only causal attention has");
}

}  // namespace

HeadNorms::HeadNorms(NodeSetup& node, const Value& qkv, const AttentionOptions& options)
    : ofQueries_(checkedHeadNorm(node, options.queryNorm)), ofKeys_(checkedHeadNorm(node, options.keyNorm)) {
    if (options.queryNorm) queryGain_ = readNorm(node, qkv, options.headSize, *options.queryNorm).gain;
    if (options.keyNorm) keyGain_ = readNorm(node, qkv, options.headSize, *options.keyNorm).gain;
    if (!options.valueNormEpsilon) return;
    const float epsilon = *options.valueNormEpsilon;
    if (!options.queryNorm || !options.keyNorm) node.refuse("a norm of the values needs norms of the queries and keys");
    if (!(epsilon >= 0)) node.refuse(formatted("expected an epsilon of zero or more, found {}", epsilon));
    ofValues_ = {.gainOffset = 1, .epsilon = epsilon};
}

Value prepareHeads(const Value& qkv, const Value& positions, const std::optional<Value>& offsets,
                   const AttentionOptions& options, KeyHeads keyHeads, std::string_view name) {
    RotationInputs inputs{positions, usesLongRope(options.rotary) ? offsets : std::nullopt, options};
    Value y = addNode(qkv, name, [&](NodeSetup& node) -> Launch {
        requireHeads(node, qkv, options.heads, options.kvHeads, options.headSize);
        if (options.headSize % 2 != 0) node.refuse(formatted("expected an even head size, found {}", options.headSize));
        requireIndices(node, "the positions", positions, qkv.shape().rows());
        if (!offsets) refuseLongRope(node, options.rotary);
        if (keyHeads == KeyHeads::Repeated) inputs.copies = options.heads / options.kvHeads;
        const RotationSlots slots{node, qkv, inputs};
        return [slots, in = node.read(qkv), out = node.output(qkv.type(), qkv.shape().withWidth(slots.yWidth()))](
                   const LaunchContext& at) { kernels::run(at.context(), slots.problem(at, in, out)); };
    });
    defineRotationGradient(y, qkv, inputs);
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
        refuseLongRope(node, rotary);
        if (rotary.queryGrowth != 0) node.refuse("only attention and rotateQkv take a query growth");
        const RotaryTable table{node, x.graph(), rotary, headSize};
        return [=, in = node.read(x), places = node.read(positions),
                out = node.output(x.type(), shape)](const LaunchContext& at) {
            kernels::run(at.context(), kernels::RotaryProblem{.type = x.type(),
                                                              .rows = shape.rows(),
                                                              .heads = static_cast<int>(shape.width() / headSize),
                                                              .headSize = headSize,
                                                              .rotation = table.at(at),
                                                              .x = at[in],
                                                              .positions = at.as<std::int32_t>(places),
                                                              .y = at[out]});
        };
    });
    // A row of queries alone, with no norm.
    const AttentionOptions options{static_cast<int>(x.shape().width() / headSize), 0, headSize, {}, rotary};
    defineRotationGradient(y, x, {positions, std::nullopt, options});
    return y;
}

Value rotateQkv(const Value& qkv, const Value& positions, const AttentionOptions& options, std::string_view name) {
    return prepareHeads(qkv, positions, std::nullopt, options, KeyHeads::Repeated, name);
}

}  // namespace keel
