#pragma once

#include <algorithm>
#include <bit>

#include "Compute/Arithmetic.h"
#include "Kernels/Cuda/Reduce.cuh"

// For kernels that reduce rows of any width. A row has a team of threads: part of a warp, or else a whole block.
namespace keel::kernels {

/// NaN if either is.
struct MaxOrNan {
    __device__ float operator()(float a, float b) const { return a > b || isnan(a) ? a : b; }
};

/// A power of two that leaves each thread a few of the loads, unless that would take more than `most`.
inline int teamFor(std::int64_t loads, int most) {
    constexpr int loadsPerThread = 4;
    return static_cast<int>(std::bit_floor<std::uint64_t>(std::clamp<std::int64_t>(loads / loadsPerThread, 1, most)));
}

inline LaunchShape teamPerRow(std::int64_t rows, int team) {
    const int threads = team > warpLanes ? team : 256;
    return {ceilDiv(rows * team, threads), threads};
}

/// Gives each thread its team's result. A grid's surplus threads must call it too.
template <class T, class Combine>
__device__ T reduceTeam(T value, int team, Combine combine, T identity = {}) {
    if (team > warpLanes) return reduceBlock(value, combine, identity);
    for (int bit = 1; bit < team; bit *= 2) value = combine(value, __shfl_xor_sync(wholeWarp, value, bit));
    return value;
}

}  // namespace keel::kernels
