module;

#include <optional>
#include <string_view>

export module Keel.Operations:Matmul;

import Keel.Graph;
import :Norm;

export namespace keel {

struct MatmulOptions {
    std::optional<Value> bias;  ///< A weight of the result's type, with an element for each row of the matrix.
    Activation activation = Activation::None;
    bool gated = false;             ///< The activated first half of the outputs multiplies the second.
    std::optional<Norm> norm;       ///< Applied to the input first.
    std::optional<Value> residual;  ///< Added last.
    bool fp32Output = false;        ///< Keeps the sums unrounded, as logits want.
};

/// activation(norm(x) * weight^T + bias) + residual. The matrix is a weight or a constant of [outputs, inputs], in the
/// type of x. It may be quantized if that is bf16 or fp16.
Value matmul(const Value& x, const Value& weight, const MatmulOptions& options = {}, std::string_view name = "matmul");

struct BatchedMatmulOptions {
    bool transposeA = false;  ///< Whether the matrices of `a` are [depth, rows].
    bool transposeB = false;  ///< Whether those of `b` are [columns, depth].
    bool fp32Output = false;
};

/// The products of any two values: [..., rows, depth] times [..., depth, columns]. Leading axes broadcast as in NumPy.
Value batchedMatmul(const Value& a, const Value& b, const BatchedMatmulOptions& options = {},
                    std::string_view name = "batchedMatmul");

}  // namespace keel
