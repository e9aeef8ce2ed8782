#pragma once

#include "Devices/Cuda/Elements.cuh"
#include "Kernels/Attention/Heads.h"

// Heads.h for threads that each take a pack of a head's pairs.
namespace keel::kernels {

/// The cosine and the sine of a pair that rotates.
__device__ inline float2 turnOf(const HeadRotation& rotation, int pair, std::int32_t position, bool isLong) {
    float2 turn;
    sincospif(rotation.halfTurns(pair, position, isLong), &turn.y, &turn.x);
    return {turn.x * rotation.magnitude, turn.y * rotation.magnitude};
}

/// The same for any pair. The lanes take no branch of their own, so that several loads can be in flight.
__device__ inline float2 turnOrRest(const HeadRotation& rotation, int pair, std::int32_t position, bool isLong) {
    if (!rotation.applies()) return {1, 0};
    const float2 turn = turnOf(rotation, min(pair, rotation.pairs - 1), position, isLong);
    return {pair < rotation.pairs ? turn.x : 1, pair < rotation.pairs ? turn.y : 0};
}

/// Where the two halves of a pack of pairs lie in every head.
struct PairPlace {
    int low;
    int high;

    /// An odd head's last element, which is never rotated, pairs with itself.
    __device__ PairPlace(const HeadRotation& rotation, int headSize, int pair)
        : low(pair < headSize / 2 ? rotation.lowOf(pair) : headSize - 1), high(rotation.highOf(pair, headSize)) {}
};

template <int N>
struct Pairs {
    Floats<N> low;
    Floats<N> high;

    template <class T>
    __device__ static Pairs load(const T* head, PairPlace place) {
        return {loadPack<T, N>(head, place.low), loadPack<T, N>(head, place.high)};
    }

    template <class T>
    __device__ void store(T* head, PairPlace place) const {
        storePack<T, N>(head, place.low, low);
        storePack<T, N>(head, place.high, high);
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

    __device__ void scale(float factor) {
#pragma unroll
        for (int i = 0; i < 2 * N; ++i) (*this)[i] *= factor;
    }

    template <class T>
    __device__ void applyGains(const HeadNorm& norm, PairPlace place, float factor = 1) {
        const Pairs gains = norm.gain != nullptr ? load(static_cast<const T*>(norm.gain), place) : Pairs{};
#pragma unroll
        for (int i = 0; i < 2 * N; ++i) (*this)[i] *= factor * (gains[i] + norm.gainOffset);
    }
};

/// Whether no pack of 16 bytes has both pairs that rotate and pairs that do not.
inline bool rotatesWholePacks(DType type, const HeadRotation& rotation) {
    return allowsWidePacks(type, rotation.pairs);
}

}  // namespace keel::kernels
