#pragma once

#include <cstdint>

// The functions that the general operations and their kernels both name.
namespace keel {

enum class Unary : std::uint8_t {
    Negate,
    Abs,
    Sign,  ///< -1, 0 or 1.
    Floor,
    Round,  ///< Halves go to the even neighbour.
    Sqrt,
    Rsqrt,
    Exp,
    Log,
    Sin,
    Cos,
    Erf,
    Sigmoid,
    Tanh,
    Relu,
    Gelu,
    GeluTanh,
    Silu,
};

/// Min and Max give NaN if either operand is NaN. A comparison gives one or zero, in the type of its operands.
enum class Binary : std::uint8_t {
    Add,
    Subtract,
    Multiply,
    Divide,
    Power,
    Min,
    Max,
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
};

/// Each gives NaN if any element is NaN.
enum class Reduction : std::uint8_t { Sum, Mean, Min, Max };

}  // namespace keel
