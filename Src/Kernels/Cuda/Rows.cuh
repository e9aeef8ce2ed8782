#pragma once

#include <algorithm>
#include <type_traits>

#include "Compute/Arithmetic.h"
#include "Devices/Cuda/Elements.cuh"
#include "Devices/Cuda/Launch.cuh"

// For kernels that give a block to each row, and pass over it more than once.
namespace keel::kernels {

inline constexpr int maxRowThreads = 1024;

/// Packs to a thread: enough loads in flight, and few enough warps that reductions stay cheap.
inline constexpr int heldPacks = 4;

inline LaunchShape blockPerRow(std::int64_t rows, std::int64_t packs) {
    const std::int64_t threads = roundUp(ceilDiv(packs, heldPacks), warpLanes);
    return {rows, static_cast<int>(std::clamp<std::int64_t>(threads, warpLanes, maxRowThreads))};
}

/// Calls `visit(column)` for each of this thread's packs of N elements, but for the first `skipped`.
template <int N, class Visit>
__device__ void forEachPack(std::int64_t width, Visit visit, int skipped = 0) {
    const int stride = blockDim.x * N;
    for (std::int64_t column = skipped * stride + threadIdx.x * N; column < width; column += stride) visit(column);
}

/// Folds the same packs: result = step(result, element).
template <class T, int N, class Step>
__device__ float foldRow(const T* row, std::int64_t width, float result, Step step, int skipped = 0) {
    const int stride = blockDim.x * N;
#pragma unroll 4
    for (std::int64_t column = skipped * stride + threadIdx.x * N; column < width; column += stride) {
        const Floats<N> pack = loadPack<T, N>(row, column);
#pragma unroll
        for (int i = 0; i < N; ++i) result = step(result, pack[i]);
    }
    return result;
}

/// This thread's share of a row. Its first packs stay in registers; in a row too wide for that, each pass reads the
/// rest again.
template <class T, int N>
class RowShare {
public:
    __device__ RowShare(const T* row, std::int64_t width) : row_(row), width_(width) {
        forEachHeld([&](int i, int column) { held_[i] = *reinterpret_cast<const Bits*>(row + column); });
    }

    /// Calls `visit(column, pack)`.
    template <class Visit>
    __device__ void forEach(Visit visit) const {
        forEachHeld([&](int i, int column) { visit(column, loadPack<T, N>(&held_[i], 0)); });
        forEachPack<N>(width_, [&](std::int64_t column) { visit(column, loadPack<T, N>(row_, column)); }, heldPacks);
    }

    /// Calls `visit(column, pack, otherPack)`. The other row is as wide, or is null and empty, and then reads as zeros.
    template <class Visit>
    __device__ void forEachWith(const RowShare& other, Visit visit) const {
        forEachHeld([&](int i, int column) {
            visit(column, loadPack<T, N>(&held_[i], 0), loadPack<T, N>(&other.held_[i], 0));
        });
        const auto visitRest = [&](std::int64_t column) {
            visit(column, loadPack<T, N>(row_, column), loadPackOrZeros<T, N>(other.row_, column));
        };
        forEachPack<N>(width_, visitRest, heldPacks);
    }

    /// result = step(result, element), for each element.
    template <class Step>
    __device__ float fold(float result, Step step) const {
        forEachHeld([&](int held, int) {
            const Floats<N> pack = loadPack<T, N>(&held_[held], 0);
#pragma unroll
            for (int i = 0; i < N; ++i) result = step(result, pack[i]);
        });
        return foldRow<T, N>(row_, width_, result, step, heldPacks);
    }

private:
    using Bits = std::conditional_t<N == 1, T, uint4>;

    template <class Visit>
    __device__ void forEachHeld(Visit visit) const {
#pragma unroll
        for (int i = 0; i < heldPacks; ++i) {
            if (const int column = (i * blockDim.x + threadIdx.x) * N; column < width_) visit(i, column);
        }
    }

    const T* row_;
    std::int64_t width_;
    Bits held_[heldPacks]{};
};

}  // namespace keel::kernels
