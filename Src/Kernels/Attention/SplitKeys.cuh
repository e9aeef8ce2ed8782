#pragma once

#include "Kernels/Attention/DecodeMerge.cuh"
#include "Kernels/Cuda/Fetch.cuh"

// What the split-KV kernels share: how a block finds its keys, attends to them, and merges its results with others.
namespace keel::kernels::decode {

/// The largest heads need twice the registers. Half the warps still leave room for another kernel's blocks.
template <int D>
inline constexpr int warps = D > 128 ? 4 : 8;
template <int D>
inline constexpr int threads = warps<D> * warpLanes;

template <int D>
LaunchShape splitShape(const AttentionProblem& p) {
    return {.blocks = p.rows * p.kvHeads * splitBlocksPerKvHead(p) * p.splits,
            .threads = threads<D>,
            .sharesMultiprocessor = true};
}

/// These kernels last a few microseconds, in which even an option that is off costs time. So the usual head sizes have
/// a second form, without the rarer options.
template <int D>
inline constexpr bool hasLeanForm = D == 64 || D == 128 || D == 256;

inline bool suitsLeanForm(const AttentionProblem& p) {
    const bool isPartial = p.rotation.applies() && p.rotation.pairs != p.headSize / 2;
    return !isPartial && p.rotation.queryGrowth == 0 && p.areLong == nullptr && !p.valueNorm.applies() &&
           p.tanhScale == 0 && p.sinks == nullptr;
}

/// Tells the compiler what suitsLeanForm has found.
template <int D>
__device__ void makeLean(AttentionProblem& p) {
    p.rotation.pairs = D / 2;
    p.rotation.queryGrowth = 0;
    p.areLong = nullptr;
    p.valueNorm = {};
    p.tanhScale = 0;
    p.sinks = nullptr;
}

/// A block's part of the problem.
struct Share {
    std::int64_t row;
    int kvHead;
    int firstHead;
    int heads;
    int split;

    __device__ explicit Share(const AttentionProblem& p) {
        const int group = p.heads / p.kvHeads;
        const int blocks = splitBlocksPerKvHead(p);
        const int headBlock = blockIdx.x % blocks;
        kvHead = blockIdx.x / blocks % p.kvHeads;
        row = blockIdx.x / blocks / p.kvHeads % p.rows;
        split = blockIdx.x / blocks / p.kvHeads / p.rows;
        firstHead = kvHead * group + headBlock * headsPerSplitBlock;
        heads = min(headsPerSplitBlock, group - headBlock * headsPerSplitBlock);
    }
};

/// The keys of a split, once the positions are known. Short histories use fewer splits than the grid has.
template <int D>
struct KeyRange {
    int splits;
    int begin;
    int end;

    __device__ KeyRange(const AttentionProblem& p, int split, int gridSplits, int firstPosition, int position) {
        const int start = p.windowStart(firstPosition) & -splitTileKeys;
        const int length = position + 1 - start;
        const int keys = roundUp(ceilDiv(length, min(gridSplits, usefulSplits(length, D))), splitTileKeys);
        splits = ceilDiv(length, keys);
        begin = start + split * keys;
        end = min(position + 1, begin + keys);
    }
};

/// Warms L2 with a warp's next few tiles.
template <class T, int D>
__device__ void prefetchTiles(const AttentionProblem& p, std::int64_t sequence, int kvHead, int first, int end) {
    const int bytes = p.cachesFp8() ? 1 : sizeof(T);
    for (int tile = 0; tile < 3 && first < end; ++tile, first += warps<D> * splitTileKeys) {
        const std::int32_t page = pageOf(p, sequence, first);
        if (!p.hasPage(page)) continue;
        const int token = first % pageTokens + laneIndex() % splitTileKeys;
        const int part = laneIndex() / splitTileKeys;
        const char* const head = static_cast<const char*>(p.cache) + p.cacheIndex(page, part, kvHead, token) * bytes;
        for (int offset = 0; offset < D * bytes; offset += cacheLineBytes) prefetchToL2(head + offset);
        if (p.cachesFp8()) prefetchToL2(head + p.codesToScale(part, kvHead, token));
    }
}

/// With the largest heads a thread takes several pairs, so that it seldom waits for more than one head's loads.
template <int D>
using Result = Merged<D, (D > 128 ? 4 : 1)>;

/// Calls visit(column, element) for the thread's part of each column's result.
template <int D, class Visit>
__device__ void forEachResult(int columns, Visit visit) {
    constexpr int step = Result<D>::step;
#pragma unroll 1
    for (unsigned item = 2 * threadIdx.x; item < columns * step; item += 2 * threads<D>)
        visit(item / step, item % step);
}

/// Spare blocks leave at once. Those of the first split call pdlWait, which orders the whole grid.
template <class T, int D>
__device__ void zeroPadding(const AttentionProblem& p, const Share& share) {
    if (share.split > 0) return;
    pdlWaitAndTrigger();
    T* const y = static_cast<T*>(p.y) + (share.row * p.heads + share.firstHead) * D;
    forEachResult<D>(share.heads, [&](int head, int e) { Result<D>{.total = 1}.storeTo(y + head * D + e); });
}

template <int D, int V = D>
struct WarpResults {
    alignas(8) float partials[headsPerSplitBlock][warps<D>][partialWidth(V)];
    bool endsLast;
};

/// The sinks of a lane's two heads, which are loaded ahead of the wait. Only the first warp of the first split has any.
template <class T>
struct Sinks {
    T ofHeads[2]{};
    bool exist;

    template <class HeadOf>
    __device__ Sinks(const AttentionProblem& p, int split, HeadOf headOf)
        : exist(p.sinks != nullptr && split == 0 && warpIndex() == 0) {
#pragma unroll
        for (int i = 0; exist && i < 2; ++i)
            ofHeads[i] = static_cast<const T*>(p.sinks)[headOf(2 * fragmentPair() + i)];
    }
};

/// One warp's online softmax. A lane holds eight adjacent elements out of every 32; a dot product does not mind their
/// order, so no shuffle is needed to match the order that the instruction names.
///
/// It may take only a slice of each value, V elements long.
template <class T, int D, int V = D>
struct WarpKeys {
    static constexpr int chunks = V / 32;
    using HeadRow = uint4[D / 32];
    using ValueRow = uint4[chunks];

    float sums[chunks][2][4]{};
    float largest[2]{-FLT_MAX, -FLT_MAX};  ///< For heads 2 * fragmentPair() and the next.
    float total[2]{};

    /// A sink is the first score.
    __device__ explicit WarpKeys(const Sinks<T>& sinks) {
#pragma unroll
        for (int head = 0; sinks.exist && head < 2; ++head) {
            largest[head] = max(largest[head], static_cast<float>(sinks.ofHeads[head]) * log2OfE);
            total[head] = fragmentRow() == 0 ? 1 : 0;
        }
    }

    template <int Chunks>
    __device__ static void load(uint4 (&to)[Chunks], const T* from) {
#pragma unroll
        for (int chunk = 0; chunk < Chunks; ++chunk) {
            to[chunk] = reinterpret_cast<const uint4*>(from)[chunk * 4 + fragmentPair()];
        }
    }

    /// Index 0 is the lane's key in the upper half of the tile, and 1 in the lower. sees(half, head) masks the
    /// scores of the lane's two heads.
    template <class Sees>
    __device__ void attend(const AttentionProblem& p, const T* queryRow, const HeadRow (&keys)[2],
                           const ValueRow (&values)[2], Sees sees) {
        HeadRow query;  // Read again each time, which frees its registers while the next keys arrive.
        load(query, queryRow);
        float scores[4]{};
#pragma unroll
        for (int c = 0; c < D / 32; ++c) {
            multiplyAdd<T>(scores, {keys[0][c].x, keys[1][c].x, keys[0][c].y, keys[1][c].y}, query[c].x, query[c].y);
            multiplyAdd<T>(scores, {keys[0][c].z, keys[1][c].z, keys[0][c].w, keys[1][c].w}, query[c].z, query[c].w);
        }
        applySoftCap(scores, p.tanhScale);
        const float scale = baseTwoScale(p);
#pragma unroll
        for (int head = 0; head < 2; ++head) {
            const float upper = sees(0, head) ? scores[head] * scale : -INFINITY;
            const float lower = sees(1, head) ? scores[head + 2] * scale : -INFINITY;
            const float top = reduceLanes<4>(max(largest[head], max(upper, lower)), Max{});
            const float decay = powerOfTwo(largest[head] - top);
            largest[head] = top;
            scores[head] = powerOfTwo(upper - top);
            scores[head + 2] = powerOfTwo(lower - top);
            total[head] = total[head] * decay + scores[head] + scores[head + 2];
#pragma unroll
            for (int i = 0; i < 4 * chunks; ++i) sums[i / 4][i / 2 % 2][i % 2 * 2 + head] *= decay;
        }
        const std::uint32_t upperWeights = transposed(packPair<T>(scores[0], scores[1]));
        const std::uint32_t lowerWeights = transposed(packPair<T>(scores[2], scores[3]));
#pragma unroll
        for (int c = 0; c < chunks; ++c) {
            const uint4& upper = values[0][c];
            const uint4& lower = values[1][c];
            multiplyAdd<T>(sums[c][0],
                           {transposed(upper.x), transposed(upper.y), transposed(lower.x), transposed(lower.y)},
                           upperWeights, lowerWeights);
            multiplyAdd<T>(sums[c][1],
                           {transposed(upper.z), transposed(upper.w), transposed(lower.z), transposed(lower.w)},
                           upperWeights, lowerWeights);
        }
    }

    /// For the whole block to call. headOf(column) counts heads through all of y's rows, and is negative for a spare
    /// column.
    template <class HeadOf>
    __device__ void finish(const AttentionProblem& p, WarpResults<D, V>& shared, int columns, int split, int splits,
                           HeadOf headOf) const {
        const auto resultOf = [&](int column) { return static_cast<T*>(p.y) + std::int64_t{headOf(column)} * D; };
        const auto partialOf = [&](int column, int i) {
            return p.partials + (std::int64_t{headOf(column)} * p.splits + i) * partialWidth(D);
        };
        publish(shared, columns);
        __syncthreads();
        forEachResult<D>(columns, [&](int column, int e) {
            if (headOf(column) < 0) return;
            const auto ofWarp = [&](int i) { return shared.partials[column][i]; };
            const auto merged = merge<Result<D>, warps<D>>(ofWarp, warps<D>, e, [](const float2* at) { return *at; });
            splits == 1 ? merged.storeTo(resultOf(column) + e) : merged.storePartial(partialOf(column, split), e);
        });
        if (splits == 1) return;

        __syncthreads();
        if (!arrivesLast(p.arrivals + headOf(0), splits, shared.endsLast)) return;
        forEachResult<D>(columns, [&](int column, int e) {
            if (headOf(column) < 0) return;
            const auto ofSplit = [&](int i) { return partialOf(column, i); };
            merge<Result<D>, 8>(ofSplit, splits, e, [](const float2* at) {
                return __ldcg(at);
            }).storeTo(resultOf(column) + e);
        });
    }

    /// The same for a block that has seen all the keys. `y` is where the slice of its first head's result starts.
    __device__ void finishSlice(WarpResults<D, V>& shared, int heads, T* y) const {
        publish(shared, heads);
        __syncthreads();
        const int head = threadIdx.x / (V / 2);
        const int element = threadIdx.x % (V / 2) * 2;
        if (head >= heads) return;
        const auto ofWarp = [&](int i) { return shared.partials[head][i]; };
        merge<Merged<V, 1>, warps<D>>(ofWarp, warps<D>, element, [](const float2* at) {
            return *at;
        }).storeTo(y + head * D + element);
    }

    __device__ void publish(WarpResults<D, V>& shared, int heads) const {
        const int firstElement = fragmentRow() / 2 * 8 + fragmentRow() % 2;
#pragma unroll
        for (int head = 0; head < 2; ++head) {
            const float weight = reduceLanes<4>(total[head], Sum{});
            if (2 * fragmentPair() + head >= heads) continue;
            float* const partial = shared.partials[2 * fragmentPair() + head][warpIndex()];
#pragma unroll
            for (int i = 0; i < 4 * chunks; ++i) {
                partial[i / 4 * 32 + firstElement + i % 4 * 2] = sums[i / 4][i / 2 % 2][i % 2 * 2 + head];
            }
            if (fragmentRow() == 0) {
                partial[V] = largest[head];
                partial[V + 1] = weight;
            }
        }
    }
};

}  // namespace keel::kernels::decode
