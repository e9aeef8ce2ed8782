#pragma once

#include <cstdint>

#include "Compute/LayerOptions.h"
#include "Compute/Tensor.h"
#include "Kernels/Queues.h"

namespace keel::kernels {

/// The gradient of y = activation(x) * factor, element by element. ReLU's slope at zero is zero.
struct ActivationGradientProblem {
    DType type = DType::F32;
    std::int64_t rows = 0;
    std::int64_t width = 0;
    Activation activation = Activation::None;
    /// Each row of x and of dx is twice as wide, and its second half is the factor's. Otherwise the factor is one.
    bool gated = false;
    const void* x = nullptr;
    const void* dy = nullptr;  ///< [rows, width]
    void* dx = nullptr;
};

void launch(const CudaQueue& queue, const ActivationGradientProblem& problem);
void launch(ThreadPool& threads, const ActivationGradientProblem& problem);

}  // namespace keel::kernels
