#include "Devices/Cuda/Elements.cuh"
#include "Devices/Cuda/Launch.cuh"
#include "Devices/Cuda/Quantize.h"
#include "Devices/QuantizeBlock.h"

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

/// A block to a row. It writes all of Fp8, and the factors of Nvfp4.
template <class T>
__global__ void rowKernel(RowsToQuantize task) {
    __shared__ unsigned largestBits;  // Magnitudes order as their bits do.
    pdlWait();
    const std::int64_t row = blockIdx.x;
    if (threadIdx.x == 0) largestBits = 0;
    __syncthreads();
    float largest = 0;
    const std::int64_t end = task.layout.columns + task.columnsAfter;
    for (std::int64_t column = threadIdx.x - task.columnsBefore; column < end; column += threads) {
        largest = fmaxf(largest, fabsf(loadChecked<T>(task, row, column)));
    }
    atomicMax(&largestBits, __float_as_uint(largest));
    __syncthreads();

    if (task.layout.format == Quantization::Nvfp4) {
        if (threadIdx.x == 0) setRowFactor(task, row, __uint_as_float(largestBits));
        return;
    }
    const float scale = fp8RowScale(__uint_as_float(largestBits), task.fromType);
    if (threadIdx.x == 0) *scalesOf<float>(task, row) = scale;
    for (std::int64_t column = threadIdx.x; column < task.layout.rowBytes(); column += threads) {
        codesOf<std::uint8_t>(task, row)[column] =
            column < task.layout.columns ? encodeFp8(loadChecked<T>(task, row, column) / scale) : 0;
    }
}

/// A thread to a block of codes, which fixes the order of its sums. The values pass through shared memory, so that they
/// are read once, with coalesced loads.
template <class T>
__global__ void blockKernel(RowsToQuantize task) {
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
    const auto load = [](int i) { return staged[threadIdx.x][i]; };
    if (row < task.rows) BlockQuantizer<decltype(load)>{task, row, gridThread() % blocks, load}.run();
}

}  // namespace

void enqueueQuantization(const CudaQueue& queue, const RowsToQuantize& task) {
    static_assert(threads == Int4Group::size);
    withElement(task.fromType, [&]<class T>() {
        if (task.layout.format == Quantization::Fp8 || task.layout.format == Quantization::Nvfp4)
            launchKernel(queue, rowKernel<T>, {.blocks = task.rows, .threads = threads, .feedsEarlyReads = true}, task);
        if (!task.layout.hasGroups()) return;
        const LaunchShape shape{.blocks = ceilDiv(task.rows * ceilDiv(task.layout.columns, Int4Group::size), threads),
                                .threads = threads,
                                .sharedBytes = threads * (Int4Group::size + 1) * sizeof(float),
                                .feedsEarlyReads = true};
        launchKernel(queue, blockKernel<T>, shape, task);
    });
}

}  // namespace keel
