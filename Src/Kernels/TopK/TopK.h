#pragma once

#include <cstdint>

#include "Compute/Arithmetic.h"
#include "Compute/Tensor.h"
#include "Kernels/Queues.h"
#include "Kernels/Ranking.h"

namespace keel::kernels {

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

/// dx[row, indices[row, i]] = dy[row, i]. The other elements are left alone.
struct TopKGradientProblem {
    DType type = DType::F32;
    std::int64_t rows = 0;
    std::int64_t width = 0;
    std::int64_t k = 1;
    const void* dy = nullptr;
    const std::int32_t* indices = nullptr;
    void* dx = nullptr;

    /// Moves one of the rows * k elements, as an unsigned integer of its size.
    template <class Bits>
    KEEL_HOST_DEVICE void move(std::int64_t i) const {
        static_cast<Bits*>(dx)[i / k * width + indices[i]] = static_cast<const Bits*>(dy)[i];
    }
    KEEL_HOST_DEVICE void operator()(std::int64_t i) const {
        type == DType::F32 ? move<std::uint32_t>(i) : move<std::uint16_t>(i);
    }
};

void launch(const CudaQueue& queue, const TopKProblem& problem);
void launch(ThreadPool& threads, const TopKProblem& problem);
void launch(const CudaQueue& queue, const TopKGradientProblem& problem);
void launch(ThreadPool& threads, const TopKGradientProblem& problem);

}  // namespace keel::kernels
