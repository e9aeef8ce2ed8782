// Rotary embedding (RoPE), alone or fused with the append to the KV cache. A thread takes a pack in the first half of a
// head, and the matching pack in the second half.

#include <cuda_fp8.h>

#include "Kernels/Attention/AttentionCuda.cuh"
#include "Kernels/Attention/Fp8Cache.h"
#include "Kernels/Cuda/Fetch.cuh"

namespace keel::kernels {
namespace {

template <int N>
struct Pairs {
    Floats<N> low;
    Floats<N> high;
};

/// Where a thread's pairs lie in every head. An odd head's last element, which is never rotated, pairs with itself.
template <class T, int N>
class PairPlace {
public:
    __device__ PairPlace(int headSize, int pair)
        : low_(pair < headSize / 2 ? pair : headSize - 1), high_(pair + headSize / 2) {}

    __device__ bool isUnpaired() const { return N == 1 && low_ == high_; }
    __device__ Pairs<N> load(const void* head) const {
        return {loadPack<T, N>(head, low_), loadPack<T, N>(head, high_)};
    }
    __device__ void store(void* head, const Pairs<N>& pairs) const {
        storePack<T, N>(head, low_, pairs.low);
        storePack<T, N>(head, high_, pairs.high);
    }
    __device__ void storeFp8(std::uint8_t* codes, const Pairs<N>& pairs, float inverseScale) const {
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
        *reinterpret_cast<Codes*>(codes + low_) = low;
        *reinterpret_cast<Codes*>(codes + high_) = high;
    }

private:
    int low_;
    int high_;
};

/// The rotation of N pairs of a head, from pair `first` on, at one position.
template <int N>
class Rotation {
public:
    Rotation() = default;
    __device__ Rotation(int first, std::int32_t position, const std::uint64_t* frequencies, float magnitude = 1) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
            sincospif(rotaryHalfTurns(position, frequencies[first + i]), &sines_[i], &cosines_[i]);
            sines_[i] *= magnitude;
            cosines_[i] *= magnitude;
        }
    }

    __device__ Pairs<N> operator()(const Pairs<N>& pairs) const {
        Pairs<N> rotated;
#pragma unroll
        for (int i = 0; i < N; ++i) {
            rotated.low[i] = pairs.low[i] * cosines_[i] - pairs.high[i] * sines_[i];
            rotated.high[i] = pairs.high[i] * cosines_[i] + pairs.low[i] * sines_[i];
        }
        return rotated;
    }

private:
    Floats<N> sines_{};
    Floats<N> cosines_{};
};

template <class T, int N>
__global__ void rotaryKernel(RotaryProblem p) {
    pdlWaitAndTrigger();
    const auto [head, pair] = placeOfThread<N>(p.headSize / 2);
    if (head >= p.rows * p.heads) return;
    const PairPlace<T, N> place{p.headSize, static_cast<int>(pair)};
    const Rotation<N> rotation{static_cast<int>(pair), p.positions[head / p.heads], p.frequencies, p.magnitude};
    place.store(static_cast<T*>(p.y) + head * p.headSize,
                rotation(place.load(static_cast<const T*>(p.x) + head * p.headSize)));
}

constexpr int mostAppendThreads = 512;

/// For a whole block to call, in which each run of `packs` threads holds a head.
template <class Value, class Combine>
__device__ Value reduceHead(Value value, int packs, Combine combine) {
    __shared__ Value ofThread[mostAppendThreads];
    __syncthreads();  // The last heads' may still be being read.
    ofThread[threadIdx.x] = value;
    __syncthreads();
    Value result = 0;
    for (int pack = 0; pack < packs; ++pack) result = combine(result, ofThread[threadIdx.x / packs * packs + pack]);
    return result;
}

/// For a whole block to call. A norm with no gain changes nothing.
template <class T, int N>
__device__ void normalizeHeads(Pairs<N>& pairs, const PairPlace<T, N>& place, const HeadNorm& norm, int headSize,
                               int packs) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) squares += pairs.low[i] * pairs.low[i] + pairs.high[i] * pairs.high[i];
    const float total = reduceHead(place.isUnpaired() ? squares / 2 : squares, packs, Sum{});
    if (norm.gain == nullptr) return;

    const float scale = rsqrtf(total / static_cast<float>(headSize) + norm.epsilon);
    const Pairs<N> gains = place.load(norm.gain);
#pragma unroll
    for (int i = 0; i < N; ++i) {
        pairs.low[i] *= scale * (gains.low[i] + norm.gainOffset);
        pairs.high[i] *= scale * (gains.high[i] + norm.gainOffset);
    }
}

/// For a whole block to call.
template <int N>
__device__ Fp8HeadScale fp8ScaleOf(const Pairs<N>& pairs, int packs) {
    std::uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) largest = max(largest, max(magnitudeBits(pairs.low[i]), magnitudeBits(pairs.high[i])));
    return Fp8HeadScale::fitting(reduceHead(largest, packs, Max{}));
}

KEEL_HOST_DEVICE int appendedHeads(const AttentionProblem& p) {
    return (copiesQueries(p) ? p.heads : 0) + 2 * p.kvHeads;
}

/// A block to each row. A thread keeps its place in the head and goes through several heads, which share its angles.
template <class T, int N, bool Normalizes>
__global__ __launch_bounds__(mostAppendThreads) void appendKernel(AttentionProblem p, bool triggersEarly) {
    if (triggersEarly) pdlTrigger();
    const std::int64_t row = blockIdx.x;
    const int queryWidth = p.heads * p.headSize;
    const int firstValueHead = p.heads + p.kvHeads;
    const int headsInRow = firstValueHead + p.kvHeads;
    const int firstHead = headsInRow - appendedHeads(p);
    const T* const qkv = static_cast<const T*>(p.qkv) + row * headsInRow * p.headSize;
    constexpr int lineElements = cacheLineBytes / sizeof(T);
    for (int e = firstHead * p.headSize + threadIdx.x * lineElements; e < headsInRow * p.headSize;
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
    const PairPlace<T, N> place{p.headSize, pair};
    const std::int32_t position = p.positions[row];
    const std::int32_t page = pageOf(p, sequence, position);
    const Rotation<N> rotation = p.frequencies != nullptr ? Rotation<N>{pair, position, p.frequencies} : Rotation<N>{};
    const int headsAtOnce = blockDim.x / packs;
    pdlWaitAndTrigger();

    for (int first = firstHead; first < headsInRow; first += headsAtOnce) {
        const int head = first + threadIdx.x / packs;
        Pairs<N> pairs = place.load(qkv + min(head, headsInRow - 1) * p.headSize);
        if (Normalizes && first < firstValueHead) {
            const HeadNorm norm = head < p.heads ? p.queryNorm : head < firstValueHead ? p.keyNorm : HeadNorm{};
            normalizeHeads(pairs, place, norm, p.headSize, packs);
        }
        if (p.frequencies != nullptr && head < firstValueHead) pairs = rotation(pairs);
        const Fp8HeadScale scale =
            p.cachesFp8() && first + headsAtOnce > p.heads ? fp8ScaleOf(pairs, packs) : Fp8HeadScale{};

        if (head < p.heads) {
            place.store(static_cast<T*>(p.queries) + row * queryWidth + head * p.headSize, pairs);
        } else if (head < headsInRow && p.hasPage(page)) {
            // In a page, as in a row, the value heads follow the key heads.
            const std::int64_t index = p.cacheIndex(page, keyPart, head - p.heads, position % pageTokens);
            if (p.cachesFp8()) {
                std::uint8_t* const codes = static_cast<std::uint8_t*>(p.cache) + index;
                place.storeFp8(codes, pairs, scale.inverse());
                if (pair == 0)
                    codes[p.codesToScale(keyPart, head - p.heads, position % pageTokens)] = scale.biasedExponent;
            } else {
                place.store(static_cast<T*>(p.cache) + index, pairs);
            }
        }
    }
}

}  // namespace

void launch(const CudaQueue& queue, const RotaryProblem& p) {
    withPack(p.type, allowsWidePacks(p.type, p.headSize / 2, p.x, p.y), [&]<class T, int N>() {
        launchKernel(queue, rotaryKernel<T, N>, threadPerPack(p.rows * p.heads * (p.headSize / 2 / N)), p);
    });
}

void launchAppend(const CudaQueue& queue, const AttentionProblem& p, bool triggersEarly) {
    const bool wide = p.headSize % 2 == 0 && allowsWidePacks(p.type, p.headSize / 2, p.qkv, p.queries, p.cache, p.y,
                                                             p.queryNorm.gain, p.keyNorm.gain);
    withPack(p.type, wide, [&]<class T, int N>() {
        // Few rows are done soonest with all their heads at once.
        const int wantedThreads = p.rows <= queue.multiprocessors ? mostAppendThreads : 128;
        const int packs = ceilDiv(p.headSize, 2) / N;
        const int headsAtOnce = std::clamp(wantedThreads / packs, 1, appendedHeads(p));
        launchKernel(queue, p.normalizesHeads() ? appendKernel<T, N, true> : appendKernel<T, N, false>,
                     {.blocks = p.rows, .threads = headsAtOnce * packs, .sharesMultiprocessor = triggersEarly}, p,
                     triggersEarly);
    });
}

}  // namespace keel::kernels
