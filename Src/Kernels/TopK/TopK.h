#pragma once

#include <cstdint>
#include <cstring>

#include "Compute/Arithmetic.h"
#include "Compute/Tensor.h"
#include "Kernels/Queues.h"

namespace keel::kernels {

/// An element and its index in one integer, which is never zero. The larger key comes first in the result.
using TopKey = unsigned long long;

KEEL_HOST_DEVICE inline TopKey topKeyOf(float value, std::int64_t index) {
    const float number = value + 0.0F;  // The sum joins the two zeros.
    std::uint32_t bits = 0;
    memcpy(&bits, &number, sizeof bits);
    const bool isNan = (bits & 0x7fffffffU) > 0x7f800000U;
    const std::uint32_t rank = isNan ? 0xffffffffU : bits ^ (bits >> 31 != 0 ? 0xffffffffU : 0x80000000U);
    return TopKey{rank} << 32 | ~static_cast<std::uint32_t>(index);
}

KEEL_HOST_DEVICE inline std::uint32_t indexOfKey(TopKey key) {
    return ~static_cast<std::uint32_t>(key);
}

/// The k largest elements of each row, largest first. Of equal ones the earlier comes first, and NaN is above all.
struct TopKProblem {
    DType type = DType::F32;
    std::int64_t rows = 0;
    std::int64_t width = 0;  ///< Below 2^31.
    std::int64_t k = 1;
    const void* x = nullptr;
    void* values = nullptr;           ///< [rows, k], or null
    std::int32_t* indices = nullptr;  ///< [rows, k]
    TopKey* scratch = nullptr;        ///< [rows, k], for the CPU
};

void launch(const CudaQueue& queue, const TopKProblem& problem);
void launch(ThreadPool& threads, const TopKProblem& problem);

}  // namespace keel::kernels
