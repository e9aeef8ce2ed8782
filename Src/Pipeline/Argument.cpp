#include "Pipeline/Argument.h"

#include <algorithm>
#include <array>

namespace keel {
namespace {

constexpr std::array typesByCode{DType::U8,  DType::U16, DType::U32, DType::U64, DType::I8,  DType::I16,
                                 DType::I32, DType::I64, DType::F16, DType::F32, DType::F64, DType::Bool};
constexpr std::int64_t bf16Code = 1001;

}  // namespace

std::int64_t detail::codeOfType(DType type) noexcept {
    return type == DType::BF16 ? bf16Code : std::ranges::find(typesByCode, type) - typesByCode.begin();
}

std::optional<DType> detail::typeOfCode(std::int64_t code) noexcept {
    if (code == bf16Code) return DType::BF16;
    if (code < 0 || code >= std::ssize(typesByCode)) return std::nullopt;
    return typesByCode[code];
}

}  // namespace keel
