#include "Compute/Quantize.h"
#include "Devices/Cuda/Elements.cuh"
#include "Devices/Cuda/Launch.cuh"
#include "Devices/Cuda/Quantize.h"

namespace keel {
namespace {

constexpr int threads = 128;

template <class T>
__device__ float loadChecked(const RowsToQuantize& task, std::int64_t row, std::int64_t column) {
    const float value = loadElement<T>(task.from, row * task.rowStride + column * task.columnStride);
    if (isfinite(value)) return value;
    *task.failure = task.failureTag;
    return 0;
}

/// A block to a row.
template <class T>
__global__ void fp8Kernel(RowsToQuantize task) {
    __shared__ unsigned largestBits;  // Magnitudes order as their bits do.
    pdlWait();
    const std::int64_t row = blockIdx.x;
    if (threadIdx.x == 0) largestBits = 0;
    __syncthreads();
    float largest = 0;
    for (std::int64_t column = threadIdx.x; column < task.layout.columns; column += threads) {
        largest = fmaxf(largest, fabsf(loadChecked<T>(task, row, column)));
    }
    atomicMax(&largestBits, __float_as_uint(largest));
    __syncthreads();

    const float scale = fp8ScaleFor(__uint_as_float(largestBits));
    if (threadIdx.x == 0) *scalesOf<float>(task, row) = scale;
    for (std::int64_t column = threadIdx.x; column < task.layout.rowBytes(); column += threads) {
        codesOf<std::uint8_t>(task, row)[column] =
            column < task.layout.columns ? encodeFp8(loadChecked<T>(task, row, column) / scale) : 0;
    }
}

/// A thread to a block of codes, which fixes the order of its sums. The values pass through shared memory, so that they
/// are read once, with coalesced loads.
template <class T>
__global__ void int4Kernel(RowsToQuantize task) {
    extern __shared__ float staged[][Int4Group::size + 1];
    pdlWait();
    const std::int64_t blocks = ceilDiv(task.layout.columns, Int4Group::size);
    const std::int64_t first = std::int64_t{blockIdx.x} * threads;
    std::int64_t row = first / blocks;
    std::int64_t block = first % blocks;
    for (int i = 0; i < threads && row < task.rows; ++i) {
        const std::int64_t column = block * Int4Group::size + threadIdx.x;
        if (column < task.layout.columns) staged[i][threadIdx.x] = loadChecked<T>(task, row, column);
        if (++block == blocks) block = 0, ++row;
    }
    __syncthreads();

    row = gridThread() / blocks;
    if (row < task.rows) quantizeBlock(task, row, gridThread() % blocks, [](int i) { return staged[threadIdx.x][i]; });
}

}  // namespace

void enqueueQuantization(const CudaQueue& queue, const RowsToQuantize& task) {
    static_assert(threads == Int4Group::size);
    withElement(task.fromType, [&]<class T>() {
        if (task.layout.format == Quantization::Fp8)
            return launchKernel(queue, fp8Kernel<T>, {.blocks = task.rows, .threads = threads, .feedsEarlyReads = true},
                                task);
        const LaunchShape shape{.blocks = ceilDiv(task.rows * ceilDiv(task.layout.columns, Int4Group::size), threads),
                                .threads = threads,
                                .sharedBytes = threads * (Int4Group::size + 1) * sizeof(float),
                                .feedsEarlyReads = true};
        launchKernel(queue, int4Kernel<T>, shape, task);
    });
}

}  // namespace keel
