#include "Pipeline/Operators/Arithmetic/Promotion.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "Common/Format.h"

namespace keel::pipeline {
namespace {

bool isReal(DType type) {
    return isFloating(type) || type == DType::F64;
}

DType promote(DType a, DType b) {
    if (a == b || b == DType::Bool) return a;
    if (a == DType::Bool) return b;
    if (isReal(a) != isReal(b)) return isReal(a) ? a : b;

    const auto [narrower, wider] = sizeOf(a) < sizeOf(b) ? std::pair{a, b} : std::pair{b, a};
    const bool areAsWide = sizeOf(a) == sizeOf(b);
    if (isReal(a)) return areAsWide ? DType::F32 : wider;  // Neither of fp16 and bf16 holds the other.
    if (!areAsWide && (isSignedInteger(wider) || !isSignedInteger(narrower))) return wider;
    return sizeOf(wider) == 1 ? DType::I16 : sizeOf(wider) == 2 ? DType::I32 : DType::I64;
}

DType commonTypeOf(const NamedFunction& function, std::span<const DType> operands) {
    const DType common = std::accumulate(operands.begin(), operands.end(), DType::Bool, promote);
    if (function.kind == NamedFunction::Bitwise && isReal(common)) {
        throw std::invalid_argument(
            formatted("'{}' needs integers or bools, found {}", function.name, toString(common)));
    }
    const bool isArithmetic = function.kind == NamedFunction::Numeric || function.kind == NamedFunction::Real;
    if (isArithmetic && common == DType::Bool && function.function != kernels::Function::Multiply) {
        throw std::invalid_argument(
            formatted("'{}' needs a number among its operands, found only bool", function.name));
    }
    return function.kind == NamedFunction::Real && !isReal(common) ? DType::F32 : common;
}

}  // namespace

bool isSignedInteger(DType type) {
    return type == DType::I8 || type == DType::I16 || type == DType::I32 || type == DType::I64;
}

DType resultTypeOf(const NamedFunction& function, std::span<const DType> operands) {
    const DType common = commonTypeOf(function, operands);
    return function.kind == NamedFunction::Comparison ? DType::Bool : common;
}

DType workingTypeOf(const NamedFunction& function, std::span<const DType> operands) {
    const DType common = commonTypeOf(function, operands);
    // A remainder keeps the low digits of its operands, which promotion could lose.
    if (function.function == kernels::Function::Remainder) {
        const auto isWideInteger = [](DType type) { return !isReal(type) && sizeOf(type) >= 4; };
        if (isReal(common) && std::ranges::any_of(operands, isWideInteger)) return DType::F64;
        if (std::ranges::count(operands, DType::U64) > 0) return DType::U64;
    }
    if (common == DType::U32) return DType::I64;
    return sizeOf(common) == 8 ? common : isReal(common) ? DType::F32 : DType::I32;
}

}  // namespace keel::pipeline
