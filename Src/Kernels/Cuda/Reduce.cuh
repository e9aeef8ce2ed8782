#pragma once

#include "Devices/Cuda/Launch.cuh"

// Reductions in a fixed order, so that the same input gives the same bits.
namespace keel::kernels {

inline constexpr unsigned wholeWarp = 0xffffffffU;

struct Sum {
    template <class T>
    __device__ T operator()(T a, T b) const {
        return a + b;
    }
};

struct Max {
    template <class T>
    __device__ T operator()(T a, T b) const {
        return max(a, b);
    }
};

__device__ inline int laneIndex() {
    return static_cast<int>(threadIdx.x % warpLanes);
}

__device__ inline int warpIndex() {
    return static_cast<int>(threadIdx.x / warpLanes);
}

/// The same, for a whole warp to call. The compiler then knows that its lanes agree, and keeps what follows from it in
/// the warp's uniform registers.
__device__ inline int uniformWarpIndex() {
    return __shfl_sync(wholeWarp, warpIndex(), 0);
}

/// Combines the lanes whose indices differ only in the bits from `Low` up to, and without, `High`.
template <int Low = 1, int High = warpLanes, class T, class Combine>
__device__ T reduceLanes(T value, Combine combine) {
#pragma unroll
    for (int bit = Low; bit < High; bit *= 2) value = combine(value, __shfl_xor_sync(wholeWarp, value, bit));
    return value;
}

/// Gives every thread the result for a block of whole warps. It is also a barrier.
template <class T, class Combine>
__device__ T reduceBlock(T value, Combine combine, T identity = {}) {
    __shared__ T ofWarp[warpLanes];
    value = reduceLanes(value, combine);
    __syncthreads();  // The last reduction may still be being read.
    if (laneIndex() == 0) ofWarp[warpIndex()] = value;
    __syncthreads();
    return reduceLanes(laneIndex() * warpLanes < blockDim.x ? ofWarp[laneIndex()] : identity, combine);
}

}  // namespace keel::kernels
