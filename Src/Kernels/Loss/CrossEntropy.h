#pragma once

#include <cstdint>

#include "Compute/Tensor.h"
#include "Kernels/Queues.h"

namespace keel::kernels {

/// For each row, loss = -log(softmax(logits + bias)[target]) / divisor, and its gradient by the logits. Both are zero,
/// whatever the row holds, if its target is negative or the divisor is zero. Both are NaN if it is past the row.
struct CrossEntropyProblem {
    DType type = DType::F32;          ///< Of the logits and the bias.
    DType gradientType = DType::F32;  ///< The same, or any if that is F32.
    std::int64_t rows = 0;
    std::int64_t width = 0;
    /// Of both matrices. The gap after a row of logits may hold garbage, and the gradient's is filled with zeros.
    std::int64_t pitch = 0;
    const void* logits = nullptr;
    const void* bias = nullptr;  ///< [width], or null
    const std::int32_t* targets = nullptr;
    const float* divisor = nullptr;
    float* losses = nullptr;
    void* gradient = nullptr;  ///< Or null. It may be the logits, if it has their type.
    float softCap = 0;  ///< Unless it is zero, each logit y, with its bias, counts as softCap * tanh(y / softCap).
};

void launch(const CudaQueue& queue, const CrossEntropyProblem& problem);
void launch(ThreadPool& threads, const CrossEntropyProblem& problem);

}  // namespace keel::kernels
