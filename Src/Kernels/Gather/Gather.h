#pragma once

#include <cstdint>

#include "Compute/QuantizedMatrix.h"
#include "Compute/Tensor.h"
#include "Kernels/Queues.h"

namespace keel::kernels {

/// y[row] = table[ids[row]] + addend[row]. An id outside the table, as on a padding row, reads as zeros.
struct GatherProblem {
    DType type = DType::F32;
    std::int64_t rows = 0;
    std::int64_t width = 0;
    std::int64_t tableRows = 0;
    const void* table = nullptr;
    const std::int32_t* ids = nullptr;
    const void* addend = nullptr;  ///< Or null.
    void* y = nullptr;
    Quantization quantization = Quantization::None;  ///< If it is quantized, the table is a QuantizedMatrix.

    KEEL_HOST_DEVICE QuantizedMatrix quantized() const { return {quantization, tableRows, width}; }
};

void launch(const CudaQueue& queue, const GatherProblem& problem);
void launch(ThreadPool& threads, const GatherProblem& problem);

}  // namespace keel::kernels
