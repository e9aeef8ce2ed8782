#pragma once

#include <cstdint>

#include "Compute/QuantizedMatrix.h"
#include "Compute/Tensor.h"
#include "Kernels/Queues.h"

namespace keel::kernels {

/// Dequantizes some rows of a weight, for a product that cannot read its codes.
struct ExpandProblem {
    DType type = DType::BF16;  ///< Of y. It has 16 bits.
    QuantizedMatrix layout;
    std::int64_t firstRow = 0;
    std::int64_t rows = 0;
    const void* weight = nullptr;
    void* y = nullptr;  ///< [rows, layout.columns]
};

void launch(const CudaQueue& queue, const ExpandProblem& problem);
void launch(ThreadPool& threads, const ExpandProblem& problem);

}  // namespace keel::kernels
