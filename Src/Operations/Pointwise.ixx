/// Element by element. Operands have one floating type, and their shapes broadcast as in NumPy.
module;

#include <optional>
#include <string_view>

#include "Kernels/Functions.h"

export module Keel.Operations:Pointwise;

import Keel.Graph;

export namespace keel {

using keel::Binary;
using keel::Unary;

/// An operand that may be a plain number, which is not rounded to the other operands' type.
struct ValueOrNumber {
    // NOLINTBEGIN(google-explicit-constructor): either may be passed.
    ValueOrNumber(const Value& operand) : value(operand) {}
    ValueOrNumber(double operand) noexcept : number(static_cast<float>(operand)) {}
    // NOLINTEND(google-explicit-constructor)

    std::optional<Value> value;
    float number = 0;
};

Value unary(const Value& x, Unary function, std::string_view name = "unary");

/// At least one operand is a value.
Value binary(const ValueOrNumber& a, Binary function, const ValueOrNumber& b, std::string_view name = "binary");

/// `a` where the condition is not zero, and otherwise `b`.
Value where(const Value& condition, const ValueOrNumber& a, const ValueOrNumber& b, std::string_view name = "where");

/// Between fp32, bf16, fp16, int32 and uint8, by way of fp32. To a floating type it rounds to nearest. To an integer it
/// drops the fraction and saturates, and NaN gives zero.
Value cast(const Value& x, DType type, std::string_view name = "cast");

/// Activates the first half of each row and multiplies it by the second: SwiGLU with Silu, GeGLU with a GELU.
Value gate(const Value& x, Activation activation, std::string_view name = "gate");

// Short forms of unary and binary.

Value activate(const Value& x, Activation activation, std::string_view name = "activate");
Value add(const Value& x, const Value& addend, std::string_view name = "add");
Value operator-(const Value& x);
Value operator+(const ValueOrNumber& a, const ValueOrNumber& b);
Value operator-(const ValueOrNumber& a, const ValueOrNumber& b);
Value operator*(const ValueOrNumber& a, const ValueOrNumber& b);
Value operator/(const ValueOrNumber& a, const ValueOrNumber& b);

}  // namespace keel
