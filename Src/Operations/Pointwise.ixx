module;

#include <string_view>

export module Keel.Operations:Pointwise;

import Keel.Graph;

export namespace keel {

Value activate(const Value& x, Activation activation, std::string_view name = "activate");

/// Activates the first half of each row and multiplies it by the second: SwiGLU with Silu, GeGLU with a GELU.
Value gate(const Value& x, Activation activation, std::string_view name = "gate");

Value add(const Value& x, const Value& addend, std::string_view name = "add");

}  // namespace keel
