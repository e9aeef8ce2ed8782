// The losses over elements. They are made of the general operations, in fp32.
module;

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "Common/Require.h"

module Keel.Operations;

import :Products;

namespace keel {
namespace {

void requireAlike(std::string_view name, const Value& x, const Value& targets) {
    if (isFloating(x.type()) && targets.type() == x.type() && targets.shape() == x.shape()) return;
    refuse("node '{}': expected values and targets of one shape and one floating type, found {} {} and {} {}", name,
           toString(x.type()), toString(x.shape()), toString(targets.type()), toString(targets.shape()));
}

Value meanOf(const Value& terms, const LossOptions& options, std::string_view name) {
    if (!options.divisor)
        return reduce(terms, terms.shape().elements() > 0 ? Reduction::Mean : Reduction::Sum, {}, name);
    requireDivisor(name, options);
    const Value divisor = reshape(*options.divisor, {});
    return where(divisor, reduce(terms, Reduction::Sum) / where(divisor, divisor, 1.0), 0.0, name);
}

}  // namespace

void requireDivisor(std::string_view node, const LossOptions& options) {
    const std::optional<Value>& divisor = options.divisor;
    if (!divisor || (divisor->type() == DType::F32 && divisor->shape().elements() == 1)) return;
    refuse("node '{}': expected the divisor to be one fp32 number, found {} {}", node, toString(divisor->type()),
           toString(divisor->shape()));
}

Value squaredError(const Value& x, const Value& targets, const LossOptions& options, std::string_view name) {
    requireAlike(name, x, targets);
    const detail::GraphRollback rollback{x.graph()};
    const Value error = cast(x, DType::F32) - cast(targets, DType::F32);
    return meanOf(error * error, options, name);
}

// log(1 + e^x) - tx, in whichever form cannot overflow. Both are exact, so the gradient is right at zero too.
Value binaryCrossEntropy(const Value& logits, const Value& targets, const LossOptions& options, std::string_view name) {
    requireAlike(name, logits, targets);
    const detail::GraphRollback rollback{logits.graph()};
    const Value x = cast(logits, DType::F32);
    const Value isPositive = binary(x, Binary::Greater, 0.0);
    const Value rest = unary(1.0 + unary(where(isPositive, -x, x), Unary::Exp), Unary::Log);
    return meanOf((isPositive - cast(targets, DType::F32)) * x + rest, options, name);
}

}  // namespace keel
