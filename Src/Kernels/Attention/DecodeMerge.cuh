#pragma once

#include "Kernels/Attention/AttentionCuda.cuh"

// How the decoding kernels merge the online softmax states of warps, and then of blocks.
namespace keel::kernels::decode {

/// A thread's pairs of adjacent elements in a head, and the head's largest score and total weight.
template <int D, int Pairs>
struct Merged {
    static constexpr int headSize = D;
    static constexpr int pairs = Pairs;
    static constexpr int step = D / pairs;

    float2 sums[pairs]{};
    float largest = -INFINITY;
    float total = 0;

    template <class T>
    __device__ void addSink(const void* sinks, int head) {
        total += sinkWeight<T>(sinks, head, largest);
    }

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

/// Merges partial results in order, a batch at a time so that their loads are in flight together.
template <class Result, int Batch, class PartialOf, class Load>
__device__ Result merge(PartialOf partialOf, int count, int element, Load load) {
    constexpr int pairs = Result::pairs;
    Result merged;
#pragma unroll 1
    for (int first = 0; first < count; first += Batch) {
        float2 sums[Batch][pairs];
        float2 weights[Batch];
        float top = merged.largest;  // It ends up finite, as the first partial's is.
#pragma unroll
        for (int i = 0; i < Batch; ++i) {
            const float* const partial = partialOf(min(first + i, count - 1));
#pragma unroll
            for (int j = 0; j < pairs; ++j)
                sums[i][j] = load(reinterpret_cast<const float2*>(partial + element + j * merged.step));
            weights[i] = load(reinterpret_cast<const float2*>(partial + Result::headSize));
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

/// For a whole block to call, after a barrier that follows its partial result. The last of the blocks to arrive sees
/// all their results, and leaves the counter at zero. `answer` is in shared memory.
__device__ inline bool arrivesLast(std::uint32_t* arrivals, int blocks, bool& answer) {
    if (threadIdx.x == 0) {
        __threadfence();
        answer = atomicInc(arrivals, blocks - 1) == blocks - 1;
        __threadfence();
    }
    __syncthreads();
    return answer;
}

}  // namespace keel::kernels::decode
