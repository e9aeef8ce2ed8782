#pragma once

#include <cstdint>

#include "Compute/LayerOptions.h"
#include "Compute/Tensor.h"
#include "Kernels/Queues.h"

namespace keel::kernels {

/// y = activation(x + bias) * factor + addend, element by element. Without a gate, y may be x.
struct PointwiseProblem {
    DType type = DType::F32;
    std::int64_t rows = 0;
    std::int64_t width = 0;
    Activation activation = Activation::None;
    /// Each row of x is twice as wide, and its second half is the factor. Otherwise the factor is one.
    bool gated = false;
    const void* x = nullptr;
    const void* bias = nullptr;    ///< [width], or null
    const void* addend = nullptr;  ///< [rows, width], or null
    void* y = nullptr;             ///< [rows, width]
};

void launch(const CudaQueue& queue, const PointwiseProblem& problem);
void launch(ThreadPool& threads, const PointwiseProblem& problem);

}  // namespace keel::kernels
