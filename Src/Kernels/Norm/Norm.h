#pragma once

#include <cstdint>

#include "Compute/LayerOptions.h"
#include "Compute/Tensor.h"
#include "Kernels/Queues.h"

namespace keel::kernels {

/// LayerNorm or RMSNorm: y = normalize(x + residual) * (gain + gainOffset) + bias + addend, over each row.
struct NormProblem {
    NormKind kind = NormKind::Rms;
    DType type = DType::F32;
    std::int64_t rows = 0;
    std::int64_t width = 0;
    float epsilon = 0;
    float gainOffset = 0;
    const void* x = nullptr;
    const void* residual = nullptr;  ///< Or null.
    const void* gain = nullptr;      ///< [width]
    const void* bias = nullptr;      ///< [width], or null
    const void* addend = nullptr;    ///< Or null.
    void* sum = nullptr;             ///< With a residual: x + residual, rounded. The norm reads the rounded values.
    void* y = nullptr;
};

void launch(const CudaQueue& queue, const NormProblem& problem);
void launch(ThreadPool& threads, const NormProblem& problem);

}  // namespace keel::kernels
