module;

#include <algorithm>
#include <cstdint>
#include <functional>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Require.h"
#include "Kernels/BatchedMatmul/BatchedMatmul.h"

module Keel.Operations;

import Keel.Kernels;
import :Rules;
import :Support;

namespace keel {
namespace {

constexpr std::int64_t longestSide = 1 << 28;

/// A value as a batch of matrices, each of them already transposed if it is to be.
struct Matrices {
    Matrices(const Value& value, bool isTransposed)
        : batch(value.shape().extents().first(value.shape().rank() - 2)),
          rows(value.shape()[batch.rank()]),
          columns(value.shape().width()) {
        if (isTransposed) std::swap(rows, columns);
    }

    std::int64_t stride() const { return batch.elements() == 1 ? 0 : rows * columns; }

    TensorShape batch;
    std::int64_t rows;
    std::int64_t columns;
};

TensorShape batchOf(const TensorShape& batch, std::int64_t rows, std::int64_t columns) {
    std::vector extents(batch.extents().begin(), batch.extents().end());
    extents.push_back(rows);
    extents.push_back(columns);
    return TensorShape{extents};
}

/// The kernels take one matrix, or one for each product. Anything between is repeated first.
Value withBatch(const Value& x, const TensorShape& batch, const std::string& name) {
    const Matrices stored{x, false};
    if (stored.batch.elements() == 1 || stored.batch.elements() == batch.elements()) return x;
    return broadcast(x, batchOf(batch, stored.rows, stored.columns), name);
}

Value swapLastAxes(const Value& x, const std::string& name) {
    std::vector<int> order(x.shape().rank());
    std::iota(order.begin(), order.end(), 0);
    std::swap(order.end()[-2], order.back());
    return transpose(x, order, name);
}

Value asMatrix(const Value& x) {
    return x.shape().rank() == 2 ? x : reshape(x, {x.shape().rows(), x.shape().width()});
}

/// Gives an operand its gradient, which is a product, summed over the batch if the operand is shared.
void addProductTo(Backward& pass, const Value& operand, const Value& a, bool transposeA, const Value& b,
                  bool transposeB) {
    if (!pass.wants(operand)) return;
    const Matrices left{a, transposeA};
    const Matrices right{b, transposeB};
    const bool isShared =
        Matrices{operand, false}.batch.elements() == 1 && left.batch.elements() * right.batch.elements() != 1;
    // Along the rows of both, the sum of the products is one deep product.
    const bool isDeep = isShared && transposeA && !transposeB && a.shape().rows() == b.shape().rows() &&
                        a.shape().rows() <= longestSide;
    const BatchedMatmulOptions options{transposeA, transposeB,
                                       gradientTypeOf(operand) == DType::F32 || (isShared && !isDeep)};
    if (!isDeep) return addSummed(pass, operand, batchedMatmul(a, b, options));
    const Value first = asMatrix(a);
    const Value second = asMatrix(b);
    addSummed(pass, operand, batchedMatmul(first, second, options));
}

Value withProductGradient(const Value& y, const Value& a, bool transposeA, const Value& b, bool transposeB) {
    return withGradient(y, [=](Backward& pass, const Value& given) {
        const Value dy = inType(given, a.type());
        transposeA ? addProductTo(pass, a, b, transposeB, dy, true) : addProductTo(pass, a, dy, false, b, !transposeB);
        transposeB ? addProductTo(pass, b, dy, true, a, transposeA) : addProductTo(pass, b, a, !transposeA, dy, false);
    });
}

Value addProducts(const Value& a, const Value& b, const TensorShape& batch, const BatchedMatmulOptions& options,
                  std::string_view name) {
    const Matrices left{a, options.transposeA};
    const Matrices right{b, options.transposeB};
    const TensorShape shape = batchOf(batch, left.rows, right.columns);
    kernels::BatchedMatmulProblem sizes{.type = a.type(),
                                        .outputType = options.fp32Output ? DType::F32 : a.type(),
                                        .batches = batch.elements(),
                                        .rows = left.rows,
                                        .depth = left.columns,
                                        .columns = right.columns,
                                        .a = {.stride = left.stride(), .isTransposed = options.transposeA},
                                        .b = {.stride = right.stride(), .isTransposed = options.transposeB}};
    // Products that share their second matrix are one tall product, which is faster.
    if (sizes.b.stride == 0 && !options.transposeA && shape.rows() <= longestSide) {
        sizes.rows = shape.rows();
        sizes.batches = 1;
    }
    const Value products = addNode(a, name, [&](NodeSetup& node) -> Launch {
        return [sizes, first = node.read(a), second = node.read(b),
                y = node.output(sizes.outputType, shape)](const LaunchContext& at) {
            if (at.memory(y).empty()) return;
            if (sizes.depth == 0) return at.context().fillBytes(at[y], 0, at.memory(y).size());
            kernels::BatchedMatmulProblem problem = sizes;
            problem.a.data = at[first];
            problem.b.data = at[second];
            problem.y = at[y];
            kernels::run(at.context(), problem);
        };
    });
    return withProductGradient(products, a, options.transposeA, b, options.transposeB);
}

}  // namespace

Value batchedMatmul(const Value& a, const Value& b, const BatchedMatmulOptions& options, std::string_view name) {
    const auto refuseBoth = [&](std::string_view expected) {
        refuse("node '{}': expected {}, found {} {}{} and {} {}{}", name, expected, toString(a.type()),
               toString(a.shape()), options.transposeA ? " transposed" : "", toString(b.type()), toString(b.shape()),
               options.transposeB ? " transposed" : "");
    };
    if (!isFloating(a.type()) || a.type() != b.type()) refuseBoth("operands of one floating type");
    if (a.shape().rank() < 2 || b.shape().rank() < 2) refuseBoth("operands of two axes or more");
    const Matrices left{a, options.transposeA};
    const Matrices right{b, options.transposeB};
    if (left.columns != right.rows) refuseBoth("[..., rows, depth] and [..., depth, columns]");
    if (std::max({left.rows, left.columns, right.columns}) > longestSide) refuseBoth("no side past 2^28");
    const std::optional<TensorShape> batch = broadcastOf(left.batch, right.batch);
    if (!batch) refuseBoth("leading axes that broadcast");

    const detail::GraphRollback rollback{a.graph()};
    const std::string prefix{name};
    const bool turnsFirst = options.transposeA && a.graph().target().type == DeviceType::Cpu;
    const Value first = withBatch(turnsFirst ? swapLastAxes(a, prefix + ".transposed") : a, *batch, prefix + ".a");
    const Value second = withBatch(b, *batch, prefix + ".b");
    return addProducts(first, second, *batch,
                       {options.transposeA && !turnsFirst, options.transposeB, options.fp32Output}, name);
}

}  // namespace keel
