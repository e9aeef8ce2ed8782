#pragma once

#include <cstdint>

#include "Compute/Tensor.h"
#include "Kernels/Queues.h"

namespace keel::kernels {

/// y[i] = a[i] * b[i], accumulated in fp32. No size is zero.
struct BatchedMatmulProblem {
    struct Operand {
        const void* data = nullptr;
        std::int64_t stride = 0;  ///< Between matrices. Zero if one serves all.
        bool isTransposed = false;
    };

    DType type = DType::F32;
    DType outputType = DType::F32;
    std::int64_t batches = 1;
    std::int64_t rows = 0;
    std::int64_t depth = 0;
    std::int64_t columns = 0;
    Operand a;  ///< [rows, depth]. Only CUDA takes it transposed.
    Operand b;  ///< [depth, columns]
    void* y = nullptr;
};

void launch(const CudaQueue& queue, const BatchedMatmulProblem& problem);
void launch(ThreadPool& threads, const BatchedMatmulProblem& problem);

}  // namespace keel::kernels
