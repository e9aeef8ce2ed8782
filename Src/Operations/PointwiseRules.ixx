/// The gradients of the operations that go element by element.
module;

#include <optional>

module Keel.Operations:PointwiseRules;

import Keel.Graph;
import :Pointwise;

namespace keel {

/// The gradient of x in `activate`, or in `gate`.
Value activationGradient(const Value& x, const Value& dy, Activation activation, bool gated = false);

/// Each is given the node's result, and returns it with its rule.
Value withUnaryGradient(const Value& y, const Value& x, Unary function);
Value withBinaryGradient(const Value& y, const ValueOrNumber& a, Binary function, const ValueOrNumber& b);
Value withWhereGradient(const Value& y, const Value& condition, const ValueOrNumber& a, const ValueOrNumber& b);
Value withGateGradient(const Value& y, const Value& x, Activation activation);

}  // namespace keel
