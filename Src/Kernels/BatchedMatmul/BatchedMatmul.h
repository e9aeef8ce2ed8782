#pragma once

#include <algorithm>
#include <cstdint>

#include "Compute/Tensor.h"
#include "Kernels/Queues.h"

namespace keel::kernels {

/// y[i] = scale * a[i] * b[i] + addend[i], accumulated in fp32. No size is zero.
struct BatchedMatmulProblem {
    struct Operand {
        const void* data = nullptr;
        std::int64_t stride = 0;  ///< Between matrices. Zero if one serves all.
        bool isTransposed = false;
        std::int64_t pitch = 0;  ///< Between stored rows. Zero if there is no gap.
    };

    DType type = DType::F32;
    DType outputType = DType::F32;
    std::int64_t batches = 1;
    std::int64_t rows = 0;
    std::int64_t depth = 0;
    std::int64_t columns = 0;
    Operand a;  ///< [rows, depth]
    Operand b;  ///< [depth, columns]
    void* y = nullptr;
    const void* addend = nullptr;  ///< Laid out as y, which it may be. Or null.
    std::int64_t yPitch = 0;
    float scale = 1;

    std::int64_t pitchOfA() const { return std::max(a.pitch, a.isTransposed ? rows : depth); }
    std::int64_t pitchOfB() const { return std::max(b.pitch, b.isTransposed ? depth : columns); }
    std::int64_t pitchOfY() const { return std::max(yPitch, columns); }
};

void launch(const CudaQueue& queue, const BatchedMatmulProblem& problem);
void launch(ThreadPool& threads, const BatchedMatmulProblem& problem);

}  // namespace keel::kernels
