#pragma once

#include "Kernels/Attention/Heads.cuh"
#include "Kernels/Bidirectional/QkvRotation.h"
#include "Kernels/Cuda/Reduce.cuh"

// What the rotation of qkv shares with its gradient.
namespace keel::kernels::rotation {

inline constexpr int threads = 128;
inline constexpr int teamLanes = 4;
inline constexpr int teams = threads / teamLanes;

/// The whole block works out a row's turns, or their transposes.
__device__ inline void findTurns(const QkvRotationProblem& p, std::int64_t row, float2* turns, bool transposed) {
    const bool isLong = p.isLong(row);
    for (int pair = threadIdx.x; pair < p.rotation.pairs; pair += threads) {
        const float2 turn = turnOf(p.rotation, pair, p.positions[row], isLong);
        turns[pair] = {turn.x, transposed ? -turn.y : turn.y};
    }
    __syncthreads();
}

/// For a whole warp to call. A lane whose team has no norm to apply passes a null head.
template <class T, int N>
__device__ float normScale(const T* head, int headSize, float epsilon) {
    float squares = 0;
    for (int e = threadIdx.x % teamLanes * N; head != nullptr && e < headSize; e += teamLanes * N) {
        const Floats<N> pack = loadPack<T, N>(head, e);
#pragma unroll
        for (int i = 0; i < N; ++i) squares += pack[i] * pack[i];
    }
    return rsqrtf(reduceLanes<1, teamLanes>(squares, Sum{}) / static_cast<float>(headSize) + epsilon);
}

}  // namespace keel::kernels::rotation
