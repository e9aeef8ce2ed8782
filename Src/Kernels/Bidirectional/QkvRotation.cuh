#pragma once

#include "Devices/Cuda/Elements.cuh"
#include "Kernels/Bidirectional/QkvRotation.h"
#include "Kernels/Cuda/Reduce.cuh"

// What the rotation of qkv shares with its gradient.
namespace keel::kernels::rotation {

inline constexpr int threads = 128;
inline constexpr int teamLanes = 4;
inline constexpr int teams = threads / teamLanes;

/// A pack in the first half of a head, and the matching pack in its second.
template <int N>
struct Pairs {
    Floats<N> low;
    Floats<N> high;

    template <class T>
    __device__ static Pairs load(const T* head, int pair, int headSize) {
        return {loadPack<T, N>(head, pair), loadPack<T, N>(head, headSize / 2 + pair)};
    }

    template <class T>
    __device__ void store(T* head, int pair, int headSize) const {
        storePack<T, N>(head, pair, low);
        storePack<T, N>(head, headSize / 2 + pair, high);
    }

    __device__ float& operator[](int i) { return i < N ? low[i] : high[i - N]; }
    __device__ float operator[](int i) const { return i < N ? low[i] : high[i - N]; }

    __device__ void turn(const float2* turns) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
            const float2 turn = turns[i];
            const float turnedLow = low[i] * turn.x - high[i] * turn.y;
            high[i] = high[i] * turn.x + low[i] * turn.y;
            low[i] = turnedLow;
        }
    }
};

/// A cosine and a sine.
__device__ inline float2 turnOf(const QkvRotationProblem& p, std::int64_t row, int pair) {
    float2 turn;
    sincospif(rotaryHalfTurns(p.positions[row], p.frequencies[pair]), &turn.y, &turn.x);
    return {turn.x * p.magnitude, turn.y * p.magnitude};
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
