/// What the operations' gradient rules share.
module;

#include <functional>
#include <optional>

module Keel.Operations:Rules;

import Keel.Graph;

namespace keel {

/// Gives its rule to the node that made y, and returns y.
Value withGradient(const Value& y, const std::function<void(Backward& pass, const Value& dy)>& rule);

/// fp32 for a weight, and otherwise its own.
DType gradientTypeOf(const Value& value);

/// As cast, but it adds no node if x has the type already.
Value inType(const Value& x, DType type);

/// Adds a gradient of a shape that the operand was broadcast to, by summing over the repeats.
void addSummed(Backward& pass, const Value& operand, const Value& gradient);

}  // namespace keel
