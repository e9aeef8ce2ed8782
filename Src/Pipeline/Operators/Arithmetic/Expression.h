#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "Pipeline/Kernels/Arithmetic/Chain.h"
#include "Pipeline/OperatorType.h"

namespace keel::pipeline {

/// A function that an expression can name.
struct NamedFunction {
    enum Kind : std::uint8_t {
        Numeric,  ///< Gives the promoted type.
        Real,     ///< The same, but fp32 in place of an integer.
        Bitwise,
        Comparison,
    };

    std::string_view name;
    std::size_t arity;
    Kind kind;
    kernels::Function function;  ///< For the second operand, or for the only one.
};

/// One function of inputs and constants, such as "sub(&0 $0:float32)". As in DALI, calls do not nest.
struct Expression {
    struct Operand {
        std::optional<std::size_t> input;  ///< Or else the constant.
        DType constantType = DType::F32;
        kernels::ChainConstant constant;
    };

    NamedFunction function;
    std::vector<Operand> operands;
};

/// Reads `expression_desc` and the constants that it names, or refuses them.
Expression parseExpression(const OperatorSetup& setup);

}  // namespace keel::pipeline
