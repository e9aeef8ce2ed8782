#pragma once

#include <cstdint>

#include "Compute/Arithmetic.h"
#include "Compute/Tensor.h"
#include "Kernels/Queues.h"

namespace keel::kernels {

/// A row and its id in one integer. Sorted, each id's rows lie together and in order, and negative ids come last.
using RowKey = std::uint64_t;

KEEL_HOST_DEVICE inline RowKey rowKeyOf(std::int64_t id, std::int64_t row) {
    return RowKey{static_cast<std::uint32_t>(id)} << 32 | static_cast<std::uint32_t>(row);
}

KEEL_HOST_DEVICE inline std::int64_t idOfKey(RowKey key) {
    return static_cast<std::int64_t>(key >> 32);
}

KEEL_HOST_DEVICE inline std::int64_t rowOfKey(RowKey key) {
    return static_cast<std::uint32_t>(key);
}

/// The gradient of a gather: y[id] = addend[id] + scale * the sum of the rows of x that have that id. A row whose id is
/// outside the table is not read. The rows are sorted by id, so their sums need no atomics and have a fixed order.
struct ScatterProblem {
    /// CUDA first sums each run of this many sorted rows that has only one id, so a common id is no thread's burden.
    static constexpr int runRows = 32;

    DType type = DType::F32;
    DType outputType = DType::F32;  ///< `type` or F32. The addend has it too.
    std::int64_t rows = 0;          ///< Below 2^31, as the table's are.
    std::int64_t width = 0;
    std::int64_t tableRows = 0;
    float scale = 1;  ///< It is rounded to `type` first.
    const void* x = nullptr;
    const std::int32_t* ids = nullptr;
    const void* addend = nullptr;  ///< Or null.
    void* y = nullptr;

    // Scratch. The CPU needs only the first.

    RowKey* keys = nullptr;          ///< [rows]
    RowKey* spareKeys = nullptr;     ///< [rows]
    std::int32_t* starts = nullptr;  ///< [tableRows + 1]
    float* runSums = nullptr;        ///< [runs, width]

    KEEL_HOST_DEVICE std::int64_t runs() const { return rows / runRows; }
};

void launch(const CudaQueue& queue, const ScatterProblem& problem);
void launch(ThreadPool& threads, const ScatterProblem& problem);

}  // namespace keel::kernels
