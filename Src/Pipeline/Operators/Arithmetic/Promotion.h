#pragma once

#include <span>

#include "Pipeline/Operators/Arithmetic/Expression.h"

namespace keel::pipeline {

/// DALI's type promotion. Throws std::invalid_argument if the function does not take these types.
DType resultTypeOf(const NamedFunction& function, std::span<const DType> operands);
/// The type of a chain that gives the result.
DType workingTypeOf(const NamedFunction& function, std::span<const DType> operands);

bool isSignedInteger(DType type);

}  // namespace keel::pipeline
