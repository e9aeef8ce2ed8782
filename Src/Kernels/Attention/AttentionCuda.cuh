#pragma once

#include "Kernels/Attention/AttentionPlan.h"
#include "Kernels/Cuda/Packs.cuh"
#include "Kernels/Cuda/RunningSoftmax.cuh"

// What the attention kernels share.
namespace keel::kernels {

/// Decodes, cache update included, a problem that has splits, no offsets and a 16-bit cache.
void launchSplitDecode(const CudaQueue& queue, const AttentionProblem& problem);
/// The same for any other problem that has splits.
void launchSplitSpans(const CudaQueue& queue, const AttentionProblem& problem);
/// Normalizes and rotates queries and keys, stores keys and values in the KV cache, and zeroes the padding rows of y.
/// If it `triggersEarly`, the next kernel may start before the one ahead of this has ended, and must read no cache
/// early.
void launchAppend(const CudaQueue& queue, const AttentionProblem& problem, bool triggersEarly);
/// After launchAppend, for the short spans of a problem that has stream blocks. A prefill kernel may come between.
void launchStreamDecode(const CudaQueue& queue, const AttentionProblem& problem, bool followsPrefill);
/// After launchAppend, for the long spans of a problem with offsets that usesTensorCores accepts.
void launchFlashPrefill(const CudaQueue& queue, const AttentionProblem& problem);
/// The same, faster, for those of them that suit it. It needs a Hopper card, and a build that targets one.
bool suitsHopperPrefill(const CudaQueue& queue, const AttentionProblem& problem);
void launchHopperPrefill(const CudaQueue& queue, const AttentionProblem& problem, float* logSumExp = nullptr);
/// After launchAppend, for a problem that hasWideHeads: its long spans, and its short ones.
void launchWidePrefill(const CudaQueue& queue, const AttentionProblem& problem, float* logSumExp = nullptr);
void launchWideDecode(const CudaQueue& queue, const AttentionProblem& problem);

/// A problem with no page table has no positions either. They count from each sequence's start, and the keys and values
/// are read from qkv. Only the Hopper and the wide prefill kernels take one, and they can then give
/// BidirectionalProblem's logSumExp.
KEEL_HOST_DEVICE inline bool hasCache(const AttentionProblem& p) {
    return p.pageTable != nullptr;
}

/// Whether launchAppend copies the queries to scratch. They are read in place unless they change or need aligning.
KEEL_HOST_DEVICE inline bool copiesQueries(const AttentionProblem& p) {
    return p.rotation.applies() || p.normalizesHeads() || reinterpret_cast<std::uintptr_t>(p.qkv) % 16 != 0;
}

/// Elements from one row's queries to the next's.
KEEL_HOST_DEVICE inline int queryStride(const AttentionProblem& p) {
    return (copiesQueries(p) ? p.heads : p.heads + 2 * p.kvHeads) * p.headSize;
}

/// Where a query is after launchAppend.
template <class T>
KEEL_HOST_DEVICE const T* readyQueries(const AttentionProblem& p, std::int64_t row, int head) {
    return static_cast<const T*>(copiesQueries(p) ? p.queries : p.qkv) + row * queryStride(p) + head * p.headSize;
}

/// Calls `body.template operator()<T, HeadSize>()` for a problem that usesTensorCores accepts.
template <class Body>
void withTensorCoreHead(const AttentionProblem& p, const Body& body) {
    withNarrowElement(p.type, [&]<class T>() {
        switch (p.headSize) {
            case 32: return body.template operator()<T, 32>();
            case 64: return body.template operator()<T, 64>();
            case 96: return body.template operator()<T, 96>();
            case 128: return body.template operator()<T, 128>();
            default: return body.template operator()<T, 256>();
        }
    });
}

/// Scores are kept in base two, so that a weight costs one instruction.
__device__ inline float baseTwoScale(const AttentionProblem& p) {
    return p.scale * log2OfE;
}

/// What to subtract from scores whose largest is given. Minus infinity, less itself, would be NaN.
__device__ inline float shiftFor(float largest) {
    return largest == -INFINITY ? 0 : largest;
}

/// The sequence that a live row belongs to, or -1 for padding. It is for a whole block to call, with the same row: each
/// thread tries one offset, which waits for far fewer loads than a binary search.
__device__ inline int sequenceOf(const AttentionProblem& p, std::int64_t row) {
    const std::int32_t position = p.positions[row];
    int first = p.offsets != nullptr ? 0 : static_cast<int>(row);
    for (int count = p.offsets != nullptr ? p.sequences + 1 : 1; count > 1;) {
        const int stride = ceilDiv<unsigned>(count, blockDim.x);
        const int tried = threadIdx.x * stride;
        const int passed = __syncthreads_count(tried < count && p.offsets[first + tried] <= row) - 1;
        if (passed < 0) return -1;
        first += passed * stride;
        count = min(stride, count - passed * stride);
    }
    return first < p.sequences && p.isLive(position) ? first : -1;
}

__device__ inline bool isLongSpan(const AttentionProblem& p, int sequence) {
    return sequence < p.sequences && p.offsetOf(sequence + 1) - p.offsetOf(sequence) > p.shortRows;
}

/// For a whole warp to call. The first long span from this sequence on, or `sequences` if there is none.
__device__ inline int nextLongSpan(const AttentionProblem& p, int sequence) {
    for (; sequence < p.sequences; sequence += warpLanes) {
        const unsigned found = __ballot_sync(wholeWarp, isLongSpan(p, sequence + laneIndex()));
        if (found != 0) return sequence + __ffs(static_cast<int>(found)) - 1;
    }
    return p.sequences;
}

/// A run of a long span's queries, which are numbered through all rows.
struct QueryBlock {
    int sequence = -1;
    int first = 0;
    int queries = 0;
};

/// The most blocks that the long spans can need. Each further span adds at most one partial block.
inline std::int64_t mostQueryBlocks(const AttentionProblem& p, int blockQueries, int queriesPerRow = 1) {
    const std::int64_t spans = std::min<std::int64_t>(p.sequences, p.rows / (p.shortRows + 1));
    return std::min(p.rows * queriesPerRow, ceilDiv(p.rows * queriesPerRow, blockQueries) + spans - 1);
}

/// For a whole warp to call.
__device__ inline QueryBlock findQueryBlock(const AttentionProblem& p, int index, int blockQueries,
                                            int queriesPerRow = 1) {
    for (int sequence = nextLongSpan(p, 0); sequence < p.sequences; sequence = nextLongSpan(p, sequence + 1)) {
        const int begin = p.offsetOf(sequence) * queriesPerRow;
        const int end = p.offsetOf(sequence + 1) * queriesPerRow;
        const int blocks = ceilDiv(end - begin, blockQueries);
        const int first = begin + index * blockQueries;
        if (index < blocks) return {sequence, first, min(blockQueries, end - first)};
        index -= blocks;
    }
    return {};
}

/// Some threads, of which this is one, do what launchAppend would had there been a cache.
template <class T, int D>
__device__ void zeroPaddingRows(const AttentionProblem& p, std::int64_t thread, std::int64_t threads) {
    const std::int64_t rowPacks = p.heads * (D / widePack<T>);
#pragma unroll 1
    for (std::int64_t pack = p.offsetOf(p.sequences) * rowPacks + thread; pack < p.rows * rowPacks; pack += threads)
        static_cast<uint4*>(p.y)[pack] = {};
}

enum CachePart : int { keyPart = 0, valuePart = 1 };

__device__ inline std::int32_t pageOf(const AttentionProblem& p, std::int64_t sequence, int position) {
    return p.pageTable[sequence * p.pagesPerSequence + position / pageTokens];
}

/// Null if the page table names a page that the cache lacks. For an FP8 cache, T is a byte.
template <class T>
__device__ T* cached(const AttentionProblem& p, std::int64_t sequence, int part, int kvHead, int position) {
    const std::int32_t page = pageOf(p, sequence, position);
    return p.hasPage(page) ? static_cast<T*>(p.cache) + p.cacheIndex(page, part, kvHead, position % pageTokens)
                           : nullptr;
}

/// The keys from `begin` up to, and without, `end`.
struct KeySpan {
    int begin = 0;
    int end = 0;
};

/// The first key that any of a warp's positions sees. A lane with no live row gives -1.
__device__ inline int windowStartOfWarp(const AttentionProblem& p, int position) {
    return __reduce_min_sync(wholeWarp, position < 0 ? INT32_MAX : p.windowStart(position));
}

}  // namespace keel::kernels
