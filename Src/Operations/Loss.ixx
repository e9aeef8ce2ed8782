/// Each of these gives one fp32 number.
module;

#include <optional>
#include <string_view>

export module Keel.Operations:Loss;

import Keel.Graph;
import :Linear;

export namespace keel {

struct LossOptions {
    /// One fp32 number to divide the sum by, so that the losses of several batches add up to a mean over them all. By
    /// default it is the number of terms. If it is zero, so are the loss and its gradients. The cross-entropies give
    /// it no gradient.
    std::optional<Value> divisor;
};

/// Of each row of logits against its int32 target. A negative target masks its row, and one past the row gives NaN.
Value crossEntropy(const Value& logits, const Value& targets, const LossOptions& options = {},
                   std::string_view name = "crossEntropy");

/// The same, of the logits that `linear` would give. It works through the rows in chunks, so that the logits are never
/// whole. The layer may have a norm and a bias, and no activation, residual or LoRA. Its logits have the type of x
/// unless it has fp32Output.
Value linearCrossEntropy(const Value& x, std::string_view name, const LinearOptions& layer, const Value& targets,
                         const LossOptions& options = {});

/// Over all elements. The two have one shape and one type.
Value squaredError(const Value& x, const Value& targets, const LossOptions& options = {},
                   std::string_view name = "squaredError");

/// Of each logit's sigmoid against a target from zero to one, over all elements. The two have one shape and one type.
Value binaryCrossEntropy(const Value& logits, const Value& targets, const LossOptions& options = {},
                         std::string_view name = "binaryCrossEntropy");

}  // namespace keel
