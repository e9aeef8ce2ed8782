#pragma once

#include <algorithm>
#include <cstdint>

#include "Compute/Arithmetic.h"
#include "Compute/Tensor.h"
#include "Kernels/Functions.h"
#include "Kernels/Queues.h"

namespace keel::kernels {

/// Reduces x of [outer, length, inner] to y of [outer, splits, inner], in fp32. Each split has its own stretch of the
/// length. The order of the terms depends on these sizes and the type alone.
struct ReduceProblem {
    DType type = DType::F32;
    DType outputType = DType::F32;
    Reduction reduction = Reduction::Sum;
    std::int64_t outer = 1;
    std::int64_t length = 1;
    std::int64_t inner = 1;
    std::int64_t splits = 1;
    float divisor = 1;  ///< Of each result. It alone makes a sum a mean.
    const void* x = nullptr;
    void* y = nullptr;

    KEEL_HOST_DEVICE bool sums() const { return reduction == Reduction::Sum || reduction == Reduction::Mean; }
    /// A minimum is the maximum of the negated elements, negated.
    KEEL_HOST_DEVICE float sign() const { return reduction == Reduction::Min ? -1.0F : 1.0F; }
    /// Of every split but the last ones, which may be short or empty. Each starts on a whole pack.
    std::int64_t splitLength() const { return roundUp(ceilDiv(length, splits), 8); }

    /// Enough splits to fill any device, if they are long enough to repay another pass.
    std::int64_t usefulSplits() const {
        constexpr std::int64_t wantedBlocks = 1024;
        constexpr std::int64_t blockWidth = 128;
        constexpr std::int64_t blockElements = 16384;
        const std::int64_t blocks = std::max<std::int64_t>(outer * ceilDiv(inner, blockWidth), 1);
        return std::max<std::int64_t>(
            std::min(wantedBlocks / blocks, length * std::min(inner, blockWidth) / blockElements), 1);
    }
};

void launch(const CudaQueue& queue, const ReduceProblem& problem);
void launch(ThreadPool& threads, const ReduceProblem& problem);

}  // namespace keel::kernels
