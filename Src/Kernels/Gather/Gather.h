#pragma once

#include <cstdint>

#include "Compute/Tensor.h"
#include "Kernels/Queues.h"

namespace keel::kernels {

/// Embedding lookup: y[row] = table[ids[row] - firstId] * scale + addend[row]. An id outside the table, as on a
/// padding row, reads as zeros.
struct GatherProblem {
    DType type = DType::F32;
    std::int64_t rows = 0;
    std::int64_t width = 0;
    std::int64_t tableRows = 0;
    const void* table = nullptr;
    const std::int32_t* ids = nullptr;
    const void* addend = nullptr;  ///< Or null.
    void* y = nullptr;
    float scale = 1;      ///< It is rounded to `type` first.
    bool isInt8 = false;  ///< Whether the table is a QuantizedMatrix of Int8, which only the CPU has.
    std::int64_t firstId = 0;
};

void launch(const CudaQueue& queue, const GatherProblem& problem);
void launch(ThreadPool& threads, const GatherProblem& problem);

}  // namespace keel::kernels
