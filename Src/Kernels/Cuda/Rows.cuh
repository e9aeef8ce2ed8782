#pragma once

#include <algorithm>

#include "Compute/Arithmetic.h"
#include "Devices/Cuda/Elements.cuh"
#include "Devices/Cuda/Launch.cuh"

// For kernels that give a block to each row. They read a row more than once; only the first pass misses the cache.
namespace keel::kernels {

inline constexpr int maxRowThreads = 1024;

/// A few packs to a thread: enough loads in flight, and few enough warps that reductions stay cheap.
inline LaunchShape blockPerRow(std::int64_t rows, std::int64_t packs) {
    return {rows, static_cast<int>(
                      std::clamp<std::int64_t>(roundUp(ceilDiv(packs, 4), warpLanes), warpLanes, maxRowThreads))};
}

/// Calls `visit(column)` for each of this thread's packs of N elements.
template <int N, class Visit>
__device__ void forEachPack(std::int64_t width, Visit visit) {
    for (std::int64_t column = threadIdx.x * N; column < width; column += blockDim.x * N) visit(column);
}

/// Folds this thread's share of a row: result = step(result, element).
template <class T, int N, class Step>
__device__ float foldRow(const T* row, std::int64_t width, float result, Step step) {
    const std::int64_t stride = blockDim.x * N;
#pragma unroll 4
    for (std::int64_t column = threadIdx.x * N; column < width; column += stride) {
        const Floats<N> pack = loadPack<T, N>(row, column);
#pragma unroll
        for (int i = 0; i < N; ++i) result = step(result, pack[i]);
    }
    return result;
}

}  // namespace keel::kernels
