/// These only move elements, so they take any type. A negative axis counts from the last.
///
/// Where the elements already lie in the right order, the plan makes the result a view, which takes no memory and no
/// time: see NodeSetup::mayOverlay.
module;

#include <cstdint>
#include <string_view>
#include <vector>

export module Keel.Operations:Rearrange;

import Keel.Graph;

export namespace keel {

/// The same elements, in the same order.
Value reshape(const Value& x, const TensorShape& shape, std::string_view name = "reshape");

/// Axis i of the result is axis order[i] of x.
Value transpose(const Value& x, const std::vector<int>& order, std::string_view name = "transpose");

/// `count` places along one axis, from `first` on.
Value slice(const Value& x, int axis, std::int64_t first, std::int64_t count, std::string_view name = "slice");

/// Joins values of one type, whose shapes differ only along this axis.
Value concatenate(const std::vector<Value>& parts, int axis, std::string_view name = "concatenate");

/// Repeats x along its axes of one, and along any new ones in front.
Value broadcast(const Value& x, const TensorShape& shape, std::string_view name = "broadcast");

}  // namespace keel
