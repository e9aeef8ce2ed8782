#pragma once

#include <cfloat>

#include "Kernels/Cuda/TensorCores.cuh"

// Online softmax, which takes scores a tile at a time. They are scaled to base two, so a weight costs one instruction.
namespace keel::kernels {

inline constexpr float log2OfE = 1.44269504F;

__device__ inline float powerOfTwo(float exponent) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
    return exponent;
}

/// The tanh of a soft cap, in one instruction. It is as exact as the 16-bit weights that come of it.
__device__ inline float fastTanh(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

/// Turns products of queries and keys into the unscaled scores of a soft cap, if there is one. A mask comes after.
template <int N>
__device__ void applySoftCap(float (&products)[N], float tanhScale) {
    if (tanhScale == 0) return;
#pragma unroll
    for (float& product : products) product = fastTanh(product * tanhScale);
}

/// What a head's sink adds to a total of weights that have this shift.
template <class T>
__device__ float sinkWeight(const void* sinks, int head, float shift) {
    return powerOfTwo(loadElement<T>(sinks, head) * log2OfE - shift);
}

/// One row, whose scores and sums are spread over `Lanes` neighbouring lanes.
template <int Lanes>
struct RunningRow {
    float shift = -FLT_MAX;  ///< The largest scaled score so far. Minus infinity, less itself, would be NaN.
    float total = 0;         ///< Of this lane's weights.

    /// Takes this lane's largest scaled score of a tile. Gives the factor that rescales the earlier sums.
    __device__ float raise(float largest) {
        const float raised = max(shift, reduceLanes<1, Lanes>(largest, Max{}));
        const float decay = powerOfTwo(shift - raised);
        shift = raised;
        total *= decay;
        return decay;
    }

    __device__ float weigh(float score, float scale) {
        const float weight = powerOfTwo(fmaf(score, scale, -shift));
        total += weight;
        return weight;
    }

    /// After the last tile.
    template <class T>
    __device__ void addSink(const void* sinks, int head) {
        if (laneIndex() % Lanes == 0) total += sinkWeight<T>(sinks, head, shift);
    }

    /// What turns the sums into the result.
    __device__ float normalizer() const { return __fdividef(1, reduceLanes<1, Lanes>(total, Sum{})); }
};

/// A warp's 16 rows of a tensor-core product. A lane has a share of two, and its element i is in row i / 2 % 2.
template <class T, int HeadSize>
struct RunningFragment {
    RunningRow<4> rows[2];
    float sums[HeadSize / 2]{};

    /// Makes the weights of the first 16 * Groups scores, as the left operand of their product with the values.
    template <int Groups, int N>
    __device__ void weigh(const float (&scores)[N], float scale, uint4 (&weights)[N / 8]) {
        float decays[2];
#pragma unroll
        for (int row = 0; row < 2; ++row) {
            float2 top{scores[2 * row], scores[2 * row + 1]};
#pragma unroll
            for (int i = 4 + 2 * row; i < 8 * Groups; i += 4) top = {max(top.x, scores[i]), max(top.y, scores[i + 1])};
            decays[row] = rows[row].raise(max(top.x, top.y) * scale);
        }
#pragma unroll
        for (int group = 0; group < Groups; ++group) {
            weights[group] = pack([&](int i) { return rows[i / 2 % 2].weigh(scores[8 * group + i], scale); });
        }
#pragma unroll
        for (int i = 0; i < HeadSize / 2; ++i) sums[i] *= decays[i / 2 % 2];
    }

    /// Calls take(column, matrices) with each 16 columns of the rounded result.
    template <class Take>
    __device__ void finish(Take take) const {
        const float scales[]{rows[0].normalizer(), rows[1].normalizer()};
#pragma unroll
        for (int column = 0; column < HeadSize; column += 16) {
            take(column, pack([&](int i) { return sums[column / 2 + i] * scales[i / 2 % 2]; }));
        }
    }

private:
    template <class Element>
    __device__ static uint4 pack(Element element) {
        float c[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) c[i] = element(i);
        return {packPair<T>(c[0], c[1]), packPair<T>(c[2], c[3]), packPair<T>(c[4], c[5]), packPair<T>(c[6], c[7])};
    }
};

}  // namespace keel::kernels
