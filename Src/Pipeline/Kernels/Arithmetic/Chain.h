#pragma once

#include <cstdint>
#include <vector>

#include "Compute/KernelContext.h"

namespace keel::kernels {

/// What a step does to the running value and its operand. Integers wrap, and dividing one by zero gives zero.
enum class Function : std::uint8_t {
    Take,
    Add,
    Subtract,
    Multiply,
    Divide,  ///< Truncates integers.
    Min,
    Max,
    AtLeast,  ///< Unlike Min and Max, these two keep a running value that is NaN.
    AtMost,
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    BitAnd,
    BitOr,
    BitXor,
    Negate,
    Abs,
    Floor,
    Ceil,
    Sqrt,
    Rsqrt,

    // The rest cost more than the memory that they touch.

    Remainder,            ///< Of truncating division for integers, and of division to nearest for floats.
    Power,                ///< An integer to a negative power is zero.
    CompareWithUnsigned,  ///< -1, 0 or 1, for an operand whose bits are those of a uint64.
    Atan2,
    Cbrt,
    Exp,
    Log,
    Log2,
    Log10,
    Sin,
    Cos,
    Tan,
    Asin,
    Acos,
    Atan,
    Sinh,
    Cosh,
    Tanh,
    Asinh,
    Acosh,
    Atanh,
};

/// A number, ready for either kind of working type.
struct ChainConstant {
    double real = 0;
    std::int64_t whole = 0;
};

/// Elementwise arithmetic. Computes each element of a batch as a running value that goes through a few steps, of which
/// the first is a Take. Each step rounds, so nothing is fused. An integer result wraps into the output, and a floating
/// one saturates.
struct ChainProblem {
    static constexpr int maxSteps = 4;

    struct Step {
        Function function = Function::Take;
        /// Its samples broadcast to the output's as in NumPy. Without one, the step has the constant.
        const TensorListView* operand = nullptr;
        ChainConstant constant;
    };

    /// fp32, fp64, int32, int64 or uint64. It is floating if any operand or the output is, and as wide as the output.
    DType workingType = DType::F32;
    std::vector<Step> steps;
    const TensorListView* output = nullptr;
};

void launch(const KernelContext& context, const ChainProblem& problem);

}  // namespace keel::kernels
