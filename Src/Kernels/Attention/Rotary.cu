// Rotary embedding (RoPE), alone or fused with the append to the KV cache. A thread takes a pack of a head's pairs.

#include <cuda_fp8.h>

#include "Kernels/Attention/AttentionCuda.cuh"
#include "Kernels/Attention/Fp8Cache.h"
#include "Kernels/Attention/Heads.cuh"
#include "Kernels/Cuda/Fetch.cuh"

namespace keel::kernels {
namespace {

template <int N>
__device__ void storeFp8(std::uint8_t* codes, PairPlace place, const Pairs<N>& pairs, float inverseScale) {
    struct alignas(N) Codes {
        std::uint8_t values[N];
    };
    Codes low;
    Codes high;
#pragma unroll
    for (int i = 0; i < N; ++i) {
        const float2 scaled{pairs.low[i] * inverseScale, pairs.high[i] * inverseScale};
        const unsigned both = __nv_cvt_float2_to_fp8x2(scaled, __NV_SATFINITE, __NV_E4M3);
        low.values[i] = both;
        high.values[i] = both >> 8;
    }
    *reinterpret_cast<Codes*>(codes + place.low) = low;
    *reinterpret_cast<Codes*>(codes + place.high) = high;
}

/// Those of N pairs of a head, from pair `first` on, at one position.
template <int N>
struct Turns {
    float2 ofPairs[N]{};
    bool rotate;

    __device__ Turns(const HeadRotation& rotation, int first, std::int32_t position, bool isLong)
        : rotate(first < rotation.pairs) {
        if (!rotate) return;
#pragma unroll
        for (int i = 0; i < N; ++i) ofPairs[i] = turnOf(rotation, first + i, position, isLong);
    }
};

template <class T, int N>
__global__ void rotaryKernel(RotaryProblem p) {
    pdlWaitAndTrigger();
    const auto [head, pair] = placeOfThread<N>(p.headSize / 2);
    if (head >= p.rows * p.heads) return;
    const PairPlace place{p.rotation, p.headSize, static_cast<int>(pair)};
    const Turns<N> turns{p.rotation, static_cast<int>(pair), p.positions[head / p.heads], false};
    auto pairs = Pairs<N>::load(static_cast<const T*>(p.x) + head * p.headSize, place);
    if (turns.rotate) pairs.turn(turns.ofPairs);
    pairs.store(static_cast<T*>(p.y) + head * p.headSize, place);
}

constexpr int mostAppendThreads = 512;

/// Whether no head's threads straddle warps. The block then has whole warps.
KEEL_HOST_DEVICE bool fitsWarps(int packs) {
    return packs <= warpLanes && (packs & (packs - 1)) == 0;
}

/// For a whole block to call, in which each run of `packs` threads holds a head.
template <class Value, class Combine>
__device__ Value reduceHead(Value value, int packs, Combine combine) {
    if (fitsWarps(packs)) {
        for (int bit = 1; bit < packs; bit *= 2) value = combine(value, __shfl_xor_sync(wholeWarp, value, bit));
        return value;
    }
    __shared__ Value ofThread[mostAppendThreads];
    __syncthreads();  // The last heads' may still be being read.
    ofThread[threadIdx.x] = value;
    __syncthreads();
    Value result = 0;
    for (int pack = 0; pack < packs; ++pack) result = combine(result, ofThread[threadIdx.x / packs * packs + pack]);
    return result;
}

/// For a whole block to call.
template <class T, int N>
__device__ void normalizeHeads(Pairs<N>& pairs, PairPlace place, const HeadNorm& norm, int headSize, int packs) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) squares += pairs.low[i] * pairs.low[i] + pairs.high[i] * pairs.high[i];
    const float total = reduceHead(N == 1 && place.low == place.high ? squares / 2 : squares, packs, Sum{});
    if (norm.applies())
        pairs.template applyGains<T>(norm, place, rsqrtf(total / static_cast<float>(headSize) + norm.epsilon));
}

/// For a whole block to call.
template <int N>
__device__ Fp8HeadScale fp8ScaleOf(const Pairs<N>& pairs, int packs) {
    std::uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) largest = max(largest, max(magnitudeBits(pairs.low[i]), magnitudeBits(pairs.high[i])));
    return Fp8HeadScale::fitting(reduceHead(largest, packs, Max{}));
}

/// The heads of a row that need work run from the first up to, and without, the end.
KEEL_HOST_DEVICE int firstHeadOf(const AttentionProblem& p) {
    return copiesQueries(p) ? 0 : p.heads;
}

KEEL_HOST_DEVICE int endHeadOf(const AttentionProblem& p) {
    return p.heads + (p.isStored ? 0 : 2 * p.kvHeads);
}

/// A block to each row. A thread keeps its place in the head and goes through several heads, which share its angles.
template <class T, int N, bool Normalizes>
__global__ __launch_bounds__(mostAppendThreads, 2) void appendKernel(AttentionProblem p, bool triggersEarly) {
    if (triggersEarly) pdlTrigger();
    const std::int64_t row = blockIdx.x;
    const int queryWidth = p.heads * p.headSize;
    const int firstValueHead = p.heads + p.kvHeads;
    const int firstHead = firstHeadOf(p);
    const int endHead = endHeadOf(p);
    const T* const qkv = static_cast<const T*>(p.qkv) + row * (firstValueHead + p.kvHeads) * p.headSize;
    constexpr int lineElements = cacheLineBytes / sizeof(T);
    for (int e = firstHead * p.headSize + threadIdx.x * lineElements; e < endHead * p.headSize;
         e += blockDim.x * lineElements) {
        prefetchToL2(qkv + e);
    }
    const int sequence = sequenceOf(p, row);
    if (sequence < 0) {
        pdlWaitAndTrigger();
        for (int e = threadIdx.x * N; e < queryWidth; e += blockDim.x * N)
            storePack<T, N>(p.y, row * queryWidth + e, {});
        return;
    }

    const int packs = ceilDiv(p.headSize, 2) / N;
    const int pair = threadIdx.x % packs * N;
    const PairPlace place{p.rotation, p.headSize, pair};
    const std::int32_t position = p.positions[row];
    const std::int32_t page = pageOf(p, sequence, position);
    const Turns<N> turns{p.rotation, pair, position, p.isLong(row)};
    const float queryFactor = p.rotation.queryFactor(position);
    const int headsAtOnce = blockDim.x / packs;
    pdlWaitAndTrigger();

    for (int first = firstHead; first < endHead; first += headsAtOnce) {
        const int head = first + threadIdx.x / packs;
        auto pairs = Pairs<N>::load(qkv + min(head, endHead - 1) * p.headSize, place);
        if (Normalizes && (first < firstValueHead || p.valueNorm.applies()))
            normalizeHeads<T>(pairs, place, p.normOf(head), p.headSize, packs);
        if (turns.rotate && head < firstValueHead) pairs.turn(turns.ofPairs);
        const Fp8HeadScale scale =
            p.cachesFp8() && first + headsAtOnce > p.heads ? fp8ScaleOf(pairs, packs) : Fp8HeadScale{};

        if (head < p.heads) {
            pairs.scale(queryFactor);
            pairs.store(static_cast<T*>(p.queries) + row * queryWidth + head * p.headSize, place);
        } else if (head < endHead && p.hasPage(page)) {
            // In a page, as in a row, the value heads follow the key heads.
            const std::int64_t index = p.cacheIndex(page, keyPart, head - p.heads, position % pageTokens);
            if (p.cachesFp8()) {
                std::uint8_t* const codes = static_cast<std::uint8_t*>(p.cache) + index;
                storeFp8(codes, place, pairs, scale.inverse());
                if (pair == 0)
                    codes[p.codesToScale(keyPart, head - p.heads, position % pageTokens)] = scale.biasedExponent;
            } else {
                pairs.store(static_cast<T*>(p.cache) + index, place);
            }
        }
    }
}

}  // namespace

void launch(const CudaQueue& queue, const RotaryProblem& p) {
    const bool wide = rotatesWholePacks(p.type, p.rotation) && allowsWidePacks(p.type, p.headSize / 2, p.x, p.y);
    withPack(p.type, wide, [&]<class T, int N>() {
        launchKernel(queue, rotaryKernel<T, N>, threadPerPack(p.rows * p.heads * (p.headSize / 2 / N)), p);
    });
}

void launchAppend(const CudaQueue& queue, const AttentionProblem& p, bool triggersEarly) {
    const bool wide =
        p.headSize % 2 == 0 && rotatesWholePacks(p.type, p.rotation) &&
        allowsWidePacks(p.type, p.headSize / 2, p.qkv, p.queries, p.cache, p.y, p.queryNorm.gain, p.keyNorm.gain);
    withPack(p.type, wide, [&]<class T, int N>() {
        // Few rows are done soonest with all their heads at once.
        const int wantedThreads = p.rows <= queue.multiprocessors ? mostAppendThreads : 128;
        const int packs = ceilDiv(p.headSize, 2) / N;
        const int headsAtOnce = std::max(std::min(wantedThreads / packs, endHeadOf(p) - firstHeadOf(p)), 1);
        const int threads = roundUp(headsAtOnce * packs, fitsWarps(packs) ? warpLanes : 1);
        launchKernel(queue, p.normalizesHeads() ? appendKernel<T, N, true> : appendKernel<T, N, false>,
                     {.blocks = p.rows, .threads = threads, .sharesMultiprocessor = triggersEarly}, p, triggersEarly);
    });
}

}  // namespace keel::kernels
