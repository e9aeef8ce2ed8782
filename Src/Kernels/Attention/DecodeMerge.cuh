#pragma once

#include "Kernels/Attention/AttentionCuda.cuh"

// The side of SplitDecode.cu that merges the online softmax states of warps, and then of splits.
namespace keel::kernels::decode {

/// A thread's pairs of adjacent elements in a head, and the head's largest score and total weight.
template <int D>
struct Merged {
    /// With the largest heads a thread takes several, so that it seldom waits for more than one head's loads.
    static constexpr int pairs = D > 128 ? 4 : 1;
    static constexpr int step = D / pairs;

    float2 sums[pairs]{};
    float largest = -INFINITY;
    float total = 0;

    template <class T>
    __device__ void storeTo(T* first) const {
#pragma unroll
        for (int j = 0; j < pairs; ++j) {
            *reinterpret_cast<std::uint32_t*>(first + j * step) =
                packPair<T>(__fdividef(sums[j].x, total), __fdividef(sums[j].y, total));
        }
    }

    __device__ void storePartial(float* partial, int element) const {
#pragma unroll
        for (int j = 0; j < pairs; ++j) *reinterpret_cast<float2*>(partial + element + j * step) = sums[j];
        if (element == 0) *reinterpret_cast<float2*>(partial + D) = {largest, total};
    }
};

/// Merges consecutive partial results, a batch at a time so that their loads are in flight together.
template <int D, int Batch, class Load>
__device__ Merged<D> merge(const float* partials, int count, int element, Load load) {
    constexpr int pairs = Merged<D>::pairs;
    Merged<D> merged;
#pragma unroll 1
    for (int first = 0; first < count; first += Batch) {
        float2 sums[Batch][pairs];
        float2 weights[Batch];
        float top = merged.largest;  // It ends up finite, since the first partial has a key.
#pragma unroll
        for (int i = 0; i < Batch; ++i) {
            const float* const partial = partials + min(first + i, count - 1) * partialWidth(D);
#pragma unroll
            for (int j = 0; j < pairs; ++j)
                sums[i][j] = load(reinterpret_cast<const float2*>(partial + element + j * merged.step));
            weights[i] = load(reinterpret_cast<const float2*>(partial + D));
            top = max(top, weights[i].x);
        }
        const float decay = powerOfTwo(merged.largest - top);
        merged.largest = top;
        merged.total *= decay;
#pragma unroll
        for (float2& sum : merged.sums) sum = {sum.x * decay, sum.y * decay};
#pragma unroll
        for (int i = 0; i < Batch; ++i) {
            const float scale = first + i < count ? powerOfTwo(weights[i].x - top) : 0;
#pragma unroll
            for (int j = 0; j < pairs; ++j) {
                merged.sums[j] = {merged.sums[j].x + scale * sums[i][j].x, merged.sums[j].y + scale * sums[i][j].y};
            }
            merged.total += scale * weights[i].y;
        }
    }
    return merged;
}

}  // namespace keel::kernels::decode
