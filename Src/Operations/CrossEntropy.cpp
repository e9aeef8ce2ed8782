// A cross-entropy's gradients come from its forward node, while the logits are at hand. Its rule only hands them over.
module;

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Require.h"
#include "Compute/Arithmetic.h"
#include "Kernels/BatchedMatmul/BatchedMatmul.h"
#include "Kernels/Loss/CrossEntropy.h"
#include "Kernels/Reduce/Reduce.h"

module Keel.Operations;

import Keel.Kernels;
import :Products;
import :Support;

namespace keel {
namespace {

void checkOperands(std::string_view name, const Value& x, const Value& targets, const LossOptions& options) {
    requireRows(name, "the input", x);
    require(x.shape().width() <= 1 << 28, "node '{}': the rows are longer than 2^28", name);
    if (targets.type() != DType::I32 || targets.shape().elements() != x.shape().rows()) {
        refuse("node '{}': expected the targets to be int32 [{}], found {} {}", name, x.shape().rows(),
               toString(targets.type()), toString(targets.shape()));
    }
    requireDivisor(name, options);
}

/// One for a row that has a target, and zero for a masked one.
Value countedRows(const Value& targets) {
    return binary(cast(targets, DType::F32), Binary::GreaterOrEqual, 0.0);
}

Value divisorOf(const Value& targets, const LossOptions& options) {
    return options.divisor ? *options.divisor : reduce(countedRows(targets), Reduction::Sum);
}

/// The slots that both losses have. The loss is the node's first output.
struct Scoring {
    Scoring(NodeSetup& node, const Value& ids, const Value& count)
        : rows(ids.shape().elements()),
          targets(node.read(ids)),
          divisor(node.read(count)),
          losses(node.scratch(DType::F32, {rows})),
          loss(node.output(DType::F32, {})) {}

    void score(const LaunchContext& at, std::int64_t firstRow, kernels::CrossEntropyProblem problem) const {
        problem.targets = at.as<std::int32_t>(targets) + firstRow;
        problem.divisor = at.as<float>(divisor);
        problem.losses = at.as<float>(losses) + firstRow;
        kernels::run(at.context(), problem);
    }

    void total(const LaunchContext& at) const {
        kernels::run(at.context(), kernels::ReduceProblem{.length = rows, .x = at[losses], .y = at[loss]});
    }

    std::int64_t rows;
    Slot targets;
    Slot divisor;
    Slot losses;
    Slot loss;
};

/// The node's outputs are the loss, and then a gradient for each of these operands.
Value defineHandover(const std::vector<Value>& outputs, const std::vector<Value>& operands) {
    const Value& loss = outputs.front();
    Graph graph = loss.graph();
    for (std::size_t i = 1; i < outputs.size(); ++i) graph.defineNoGradient(outputs[i]);
    graph.defineGradient(loss, [=](Backward& pass) {
        for (std::size_t i = 0; i < operands.size(); ++i) {
            if (!pass.wants(operands[i])) continue;
            const Value& gradient = outputs[i + 1];
            pass.add(operands[i], pass.isLoss(loss) ? gradient : cast(gradient, DType::F32) * pass.of(loss));
        }
    });
    return loss;
}

/// Each chunk reads the matrix again, and adds to all of its gradient, so long ones are faster.
std::int64_t rowsPerChunk(const NodeSetup& node, std::int64_t rows, std::int64_t rowBytes, bool trainsMatrix) {
    constexpr std::int64_t grain = 128;
    const std::int64_t leastRows = targetsCuda(node) ? 1024 : 256;
    const std::int64_t mostBytes = std::int64_t{!targetsCuda(node) ? 128 : trainsMatrix ? 1024 : 256} << 20;
    const std::int64_t fitting = std::max(mostBytes / rowBytes / grain, std::int64_t{1}) * grain;
    const std::int64_t chunks = ceilDiv(rows, std::min(std::max(ceilDiv(rows, 4), leastRows), fitting));
    return chunks > 1 ? roundUp(ceilDiv(rows, chunks), grain) : rows;
}

/// The launch of linearCrossEntropy.
class ChunkedHead {
public:
    ChunkedHead(NodeSetup& node, const Value& x, const LayerWeights& layer, const LinearOptions& options,
                const Scoring& scoring)
        : type_(x.type()),
          logitType_(options.fp32Output ? DType::F32 : type_),
          softCap_(options.softCap.value_or(0)),
          inputs_(x.shape().width()),
          classes_(options.features),
          pitch_(roundUp(classes_, 64)),
          chunkRows_(rowsPerChunk(node, scoring.rows, pitch_ * static_cast<std::int64_t>(sizeOf(logitType_)),
                                  layer.weight.needsGradient())),
          scoring_(scoring),
          pieces_(node, layer.weight, alignedClasses),
          x_(node.read(x)),
          bias_(node.read(layer.bias)),
          logits_(node.scratch(logitType_, {chunkRows_, pitch_})) {
        const bool trainsBias = layer.bias && layer.bias->needsGradient();
        if (x.needsGradient()) dx_ = node.output(pieces_.sumType(), x.shape());
        if (layer.weight.needsGradient()) dWeight_ = node.output(DType::F32, layer.weight.shape());
        if (trainsBias) {
            dBias_ = node.output(DType::F32, {classes_});
            biasShares_ = node.scratch(DType::F32, {chunks() + 1, pitch_});
        }
        if (x.needsGradient() || layer.weight.needsGradient() || trainsBias) {
            dLogits_ = logitType_ == type_ ? logits_ : node.scratch(type_, {chunkRows_, pitch_});
        }
    }

    void operator()(const LaunchContext& at) const {
        for (std::int64_t chunk = 0; chunk < chunks(); ++chunk) {
            const std::int64_t first = chunk * chunkRows_;
            const std::int64_t rows = std::min(chunkRows_, scoring_.rows - first);
            makeLogits(at, first, rows);
            scoring_.score(at, first,
                           {.type = logitType_,
                            .gradientType = type_,
                            .rows = rows,
                            .width = classes_,
                            .pitch = pitch_,
                            .logits = at[logits_],
                            .bias = at[bias_],
                            .gradient = at[dLogits_],
                            .softCap = softCap_});
            if (at[dx_] != nullptr) makeInputGradient(at, first, rows);
            if (at[dWeight_] != nullptr) addWeightGradient(at, first, rows);
            if (at[dBias_] != nullptr) sumRows(at, type_, at[dLogits_], rows, chunk);
        }
        scoring_.total(at);
        if (at[dWeight_] != nullptr && chunks() == 0)
            at.context().fillBytes(at[dWeight_], 0, at.memory(dWeight_).size());
        if (at[dBias_] != nullptr) {
            sumRows(at, DType::F32, at[biasShares_], chunks(), chunks());
            at.context().copy(at[dBias_], at.as<float>(biasShares_) + chunks() * pitch_, at.memory(dBias_).size());
        }
    }

private:
    /// cuBLASLt's fast kernels take sides in whole 16 bytes, so the last few classes get products of their own.
    static constexpr std::int64_t alignedClasses = 8;

    std::int64_t chunks() const { return scoring_.rows > 0 ? ceilDiv(scoring_.rows, chunkRows_) : 0; }

    void makeLogits(const LaunchContext& at, std::int64_t first, std::int64_t rows) const {
        for (const MatrixPieces::Piece& piece : pieces_.all()) {
            kernels::run(at.context(),
                         kernels::BatchedMatmulProblem{.type = type_,
                                                       .outputType = logitType_,
                                                       .rows = rows,
                                                       .depth = inputs_,
                                                       .columns = piece.rows,
                                                       .a = {.data = elementAt(at[x_], type_, first * inputs_)},
                                                       .b = {.data = pieces_.fetch(at, piece), .isTransposed = true},
                                                       .y = elementAt(at[logits_], logitType_, piece.first),
                                                       .yPitch = pitch_});
        }
    }

    void makeInputGradient(const LaunchContext& at, std::int64_t first, std::int64_t rows) const {
        void* const dx = elementAt(at[dx_], pieces_.sumType(), first * inputs_);
        const void* earlier = nullptr;
        for (const MatrixPieces::Piece& piece : pieces_.all()) {
            kernels::run(at.context(), kernels::BatchedMatmulProblem{
                                           .type = type_,
                                           .outputType = pieces_.sumType(),
                                           .rows = rows,
                                           .depth = piece.rows,
                                           .columns = inputs_,
                                           .a = {.data = elementAt(at[dLogits_], type_, piece.first), .pitch = pitch_},
                                           .b = {.data = pieces_.fetch(at, piece)},
                                           .y = dx,
                                           .addend = std::exchange(earlier, dx)});
        }
    }

    void addWeightGradient(const LaunchContext& at, std::int64_t first, std::int64_t rows) const {
        for (const MatrixPieces::Piece& piece : pieces_.all()) {
            float* const sum = at.as<float>(dWeight_) + piece.first * inputs_;
            kernels::run(
                at.context(),
                kernels::BatchedMatmulProblem{
                    .type = type_,
                    .outputType = DType::F32,
                    .rows = piece.rows,
                    .depth = rows,
                    .columns = inputs_,
                    .a = {.data = elementAt(at[dLogits_], type_, piece.first), .isTransposed = true, .pitch = pitch_},
                    .b = {.data = elementAt(at[x_], type_, first * inputs_)},
                    .y = sum,
                    .addend = first > 0 ? sum : nullptr});
        }
    }

    /// Into one of the bias's shares. Each chunk has one, and the last is their total.
    void sumRows(const LaunchContext& at, DType type, const void* matrix, std::int64_t rows, std::int64_t share) const {
        kernels::run(at.context(), kernels::ReduceProblem{.type = type,
                                                          .length = rows,
                                                          .inner = pitch_,
                                                          .x = matrix,
                                                          .y = at.as<float>(biasShares_) + share * pitch_});
    }

    DType type_;
    DType logitType_;
    float softCap_;
    std::int64_t inputs_;
    std::int64_t classes_;
    std::int64_t pitch_;  ///< Rows of logits start on cache lines.
    std::int64_t chunkRows_;
    Scoring scoring_;
    MatrixPieces pieces_;
    Slot x_;
    Slot bias_;
    Slot logits_;
    Slot dLogits_;
    Slot dx_;
    Slot dWeight_;
    Slot dBias_;
    Slot biasShares_;
};

/// A masked row's gradient is zero, but zero times the NaN that it may hold would not be.
Value zeroMaskedRows(const Value& x, const Value& targets) {
    return where(reshape(cast(countedRows(targets), x.type()), x.shape().withWidth(1)), x, 0.0);
}

}  // namespace

Value crossEntropy(const Value& logits, const Value& targets, const LossOptions& options, std::string_view name) {
    checkOperands(name, logits, targets, options);
    const detail::GraphRollback rollback{logits.graph()};
    const Value divisor = divisorOf(targets, options);
    const std::vector<Value> outputs = logits.graph().add(name, [&](NodeSetup& node) -> Launch {
        const Scoring scoring{node, targets, divisor};
        const Slot gradient = logits.needsGradient() ? node.output(logits.type(), logits.shape()) : Slot{};
        return [=, in = node.read(logits)](const LaunchContext& at) {
            scoring.score(at, 0,
                          {.type = logits.type(),
                           .gradientType = logits.type(),
                           .rows = scoring.rows,
                           .width = logits.shape().width(),
                           .pitch = logits.shape().width(),
                           .logits = at[in],
                           .gradient = at[gradient]});
            scoring.total(at);
        };
    });
    return defineHandover(outputs, logits.needsGradient() ? std::vector{logits} : std::vector<Value>{});
}

Value linearCrossEntropy(const Value& x, std::string_view name, const LinearOptions& layer, const Value& targets,
                         const LossOptions& options) {
    Graph graph = x.graph();
    checkOperands(name, x, targets, options);
    require(layer.activation == Activation::None && !layer.residual,
            "node '{}': a layer that is fused with its loss can have no activation or residual", name);
    require(!hasAdapter(graph, {std::string{name}}), "node '{}': a layer that is fused with its loss can have no LoRA",
            name);
    const float cap = layer.softCap.value_or(1);
    require(std::isnormal(cap) && cap > 0, "node '{}': expected a soft cap above zero, found {}", name, cap);

    const detail::GraphRollback rollback{graph};
    const LayerWeights weights = declareLayer(x, name, layer);
    requireQuantizedInput(name, x, weights.weight);
    Value rows =
        learnsThrough(x, weights.weight, {.bias = weights.bias, .norm = layer.norm}) ? zeroMaskedRows(x, targets) : x;
    if (layer.norm) rows = normalize(rows, *layer.norm);
    const Value divisor = divisorOf(targets, options);
    const std::vector<Value> outputs = graph.add(std::string{name} + ".crossEntropy", [&](NodeSetup& node) -> Launch {
        return ChunkedHead{node, rows, weights, layer, {node, targets, divisor}};
    });

    std::vector<Value> learners{rows, weights.weight};
    if (weights.bias) learners.push_back(*weights.bias);
    std::erase_if(learners, [](const Value& value) { return !value.needsGradient(); });
    return defineHandover(outputs, learners);
}

}  // namespace keel
