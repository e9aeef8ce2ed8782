module;

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "Compute/Arithmetic.h"
#include "Kernels/BatchedMatmul/BatchedMatmul.h"
#include "Kernels/Linear/Expand.h"

module Keel.Operations;

import Keel.Kernels;
import :Products;
import :Rules;
import :Support;

namespace keel {
namespace {

/// A GPU needs a long product to be at its best, and a CPU a piece that stays in its cache.
std::int64_t mostExpandedRows(const NodeSetup& node, const WeightLayout& layout) {
    const std::int64_t elements = targetsCuda(node) ? 64 << 20 : 1 << 20;
    return std::max<std::int64_t>(elements / layout.shape[1], 1);
}

/// dx = dy * weight
void addInputGradient(Backward& pass, const Value& x, const Value& weight, const Value& dy) {
    const std::optional<Value> sum = pass.takeSum(x);
    bool isSumAdded = false;
    const Value dx = addNode(x, "input", [&](NodeSetup& node) -> Launch {
        const MatrixPieces pieces{node, weight};
        isSumAdded = sum && sum->type() == pieces.sumType();
        return [=, from = node.read(dy), addend = isSumAdded ? node.read(sum) : Slot{},
                to = node.output(pieces.sumType(), x.shape())](const LaunchContext& at) {
            if (at.memory(to).empty()) return;
            const void* earlier = at[addend];
            for (const MatrixPieces::Piece& piece : pieces.all()) {
                kernels::run(at.context(),
                             kernels::BatchedMatmulProblem{
                                 .type = x.type(),
                                 .outputType = pieces.sumType(),
                                 .rows = x.shape().rows(),
                                 .depth = piece.rows,
                                 .columns = x.shape().width(),
                                 .a = {.data = elementAt(at[from], x.type(), piece.first), .pitch = dy.shape().width()},
                                 .b = {.data = pieces.fetch(at, piece)},
                                 .y = at[to],
                                 .addend = earlier});
                earlier = at[to];
            }
        };
    });
    if (sum && !isSumAdded) pass.add(x, *sum);
    pass.add(x, dx);
}

}  // namespace

MatrixPieces::MatrixPieces(NodeSetup& node, const Value& matrix, std::int64_t grain)
    : layout_(matrix.weightLayout().value_or(WeightLayout{matrix.type(), matrix.shape()})), matrix_(node.read(matrix)) {
    const bool isQuantized = layout_.quantization != Quantization::None;
    const std::int64_t rows = layout_.shape[0];
    const std::int64_t even = rows / grain * grain;
    const std::int64_t count = isQuantized ? ceilDiv(rows, mostExpandedRows(node, layout_)) : 1;
    const std::int64_t step = roundUp(ceilDiv(rows, count), 128);

    // The leftover comes first, so that only its small share of a sum is rounded twice.
    if (even < rows) pieces_.push_back({even, rows - even});
    for (std::int64_t first = 0; first < even; first += step) pieces_.push_back({first, std::min(step, even - first)});
    if (isQuantized) expanded_ = node.scratch(layout_.type, {std::min(step, rows), layout_.shape[1]});
    sumType_ = step < even ? DType::F32 : layout_.type;
}

void* MatrixPieces::fetch(const LaunchContext& at, const Piece& piece) const {
    const auto& [type, shape, quantization] = layout_;
    if (quantization == Quantization::None) return elementAt(at[matrix_], type, piece.first * shape[1]);
    kernels::run(at.context(), kernels::ExpandProblem{.type = type,
                                                      .layout = {quantization, shape[0], shape[1]},
                                                      .firstRow = piece.first,
                                                      .rows = piece.rows,
                                                      .weight = at[matrix_],
                                                      .y = at[expanded_]});
    return at[expanded_];
}

bool learnsThrough(const Value& x, const Value& weight, const MatmulOptions& options) {
    const auto needs = [](const std::optional<Value>& value) { return value && value->needsGradient(); };
    if (needs(x) || needs(weight) || needs(options.bias)) return true;
    if (!options.norm) return false;
    const NormParameters norm = declareNorm(x, x.shape().width(), *options.norm);
    return needs(norm.gain) || needs(norm.bias);
}

void addMatrixGradient(Backward& pass, const Value& matrix, const Columns& dy, const Columns& x, float scale) {
    const DType type = x.of.type();
    if (!pass.wants(matrix) || x.of.shape().rows() == 0) return pass.skip(matrix);
    std::optional<Value> sum = pass.takeSum(matrix);
    if (sum) sum = inType(*sum, DType::F32);  // A constant's has its own type.
    pass.add(matrix, addNode(matrix, "weight", [&](NodeSetup& node) -> Launch {
                 return [=, left = node.read(dy.of), right = node.read(x.of), addend = node.read(sum),
                         to = node.output(DType::F32, matrix.shape())](const LaunchContext& at) {
                     kernels::run(at.context(),
                                  kernels::BatchedMatmulProblem{
                                      .type = type,
                                      .outputType = DType::F32,
                                      .rows = dy.count,
                                      .depth = x.of.shape().rows(),
                                      .columns = x.count,
                                      .a = {.data = elementAt(at[left], type, dy.first),
                                            .isTransposed = true,
                                            .pitch = dy.of.shape().width()},
                                      .b = {.data = elementAt(at[right], type, x.first), .pitch = x.of.shape().width()},
                                      .y = at[to],
                                      .addend = at[addend],
                                      .scale = scale});
                 };
             }));
}

void addProductGradients(Backward& pass, const Value& dy, const Value& x, const Value& weight,
                         const std::optional<Value>& bias) {
    if (bias) addSummed(pass, *bias, dy);
    if (!pass.wants(x) && !pass.wants(weight)) return;
    const Value operand = inType(dy, x.type());
    addMatrixGradient(pass, weight, {operand, 0, dy.shape().width()}, {x, 0, x.shape().width()});
    if (pass.wants(x)) addInputGradient(pass, x, weight, operand);
}

}  // namespace keel
