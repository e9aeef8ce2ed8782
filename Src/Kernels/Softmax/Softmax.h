#pragma once

#include <cstdint>

#include "Compute/Tensor.h"
#include "Kernels/Queues.h"

namespace keel::kernels {

/// Softmax over each row. Minus infinity masks an element, and a row masked whole becomes zeros.
struct SoftmaxProblem {
    DType type = DType::F32;
    std::int64_t rows = 0;
    std::int64_t width = 0;
    const void* x = nullptr;
    void* y = nullptr;
};

/// y[row] = log(softmax(logits[row])[ids[row]]), or zero if the id is outside the row.
struct LogProbabilityProblem {
    DType type = DType::F32;
    std::int64_t rows = 0;
    std::int64_t width = 0;
    const void* logits = nullptr;
    const std::int32_t* ids = nullptr;
    float* y = nullptr;
};

/// dx = y * (dy - sum(y * dy)), over each row.
struct SoftmaxGradientProblem {
    DType type = DType::F32;
    std::int64_t rows = 0;
    std::int64_t width = 0;
    const void* y = nullptr;
    const void* dy = nullptr;
    void* dx = nullptr;
};

/// dx[row] = dy[row] * (oneHot(ids[row]) - softmax(logits[row])), or zeros if the id is outside the row.
struct LogProbabilityGradientProblem {
    DType type = DType::F32;
    std::int64_t rows = 0;
    std::int64_t width = 0;
    const void* logits = nullptr;
    const std::int32_t* ids = nullptr;
    const float* dy = nullptr;
    void* dx = nullptr;
};

void launch(const CudaQueue& queue, const SoftmaxProblem& problem);
void launch(ThreadPool& threads, const SoftmaxProblem& problem);
void launch(const CudaQueue& queue, const LogProbabilityProblem& problem);
void launch(ThreadPool& threads, const LogProbabilityProblem& problem);
void launch(const CudaQueue& queue, const SoftmaxGradientProblem& problem);
void launch(ThreadPool& threads, const SoftmaxGradientProblem& problem);
void launch(const CudaQueue& queue, const LogProbabilityGradientProblem& problem);
void launch(ThreadPool& threads, const LogProbabilityGradientProblem& problem);

}  // namespace keel::kernels
