// Flash attention on mma.sync, for any card from sm_80 on.
//
// A block takes 128 queries of one head and walks their windows a page at a time, with an online softmax. Each of its
// four warps owns two 16-row tiles, so that a key or value read from shared memory is used twice. A page's values
// arrive by cp.async while its scores are computed, and the next page's keys while its values are summed.

#include "Kernels/Attention/PaddedTile.cuh"
#include "Kernels/Cuda/TensorCores.cuh"

namespace keel::kernels {
namespace {

constexpr int threads = 128;

template <class T, int D>
struct Tiles {
    /// The largest heads take half the queries, for the registers' sake, and half a page, for shared memory's.
    static constexpr int warpTiles = D > 128 ? 1 : 2;
    static constexpr int stepKeys = D > 128 ? pageTokens / 2 : pageTokens;
    static constexpr int warpRows = warpTiles * 16;
    static constexpr int blockRows = threads / warpLanes * warpRows;

    // The extra 16 bytes avoid bank conflicts among the eight rows of an ldmatrix.
    alignas(16) T queries[blockRows][D + 8];
    T keys[stepKeys][D + 8];
    T values[stepKeys][D + 8];
    int positions[blockRows];
};

/// A warp's rows. Index [tile][half] is the lane's row in the upper or lower half of a tile.
template <class T, int D>
struct WarpRows {
    static constexpr int warpTiles = Tiles<T, D>::warpTiles;
    static constexpr int stepKeys = Tiles<T, D>::stepKeys;
    using Scores = float[warpTiles][stepKeys / 8][4];

    Tiles<T, D>& shared;
    float sums[warpTiles][D / 8][4]{};
    float largest[warpTiles][2];
    float total[warpTiles][2]{};

    __device__ explicit WarpRows(Tiles<T, D>& tiles) : shared(tiles) {
#pragma unroll
        for (auto& tile : largest) tile[0] = tile[1] = -INFINITY;
    }

    __device__ static int firstRowOf(int tile) { return (warpIndex() * warpTiles + tile) * 16; }
    __device__ static int rowOf(int tile, int half) { return firstRowOf(tile) + half * 8 + fragmentRow(); }

    __device__ void score(Scores& scores) const {
        const int lane = laneIndex();
#pragma unroll
        for (int depth = 0; depth < D; depth += 16) {
            uint4 queries[warpTiles];
#pragma unroll
            for (int tile = 0; tile < warpTiles; ++tile) {
                queries[tile] = loadMatrices(&shared.queries[firstRowOf(tile) + lane % 16][depth + lane / 16 * 8]);
            }
#pragma unroll
            for (int key = 0; key < stepKeys; key += 16) {
                const uint4 keys = loadMatrices(&shared.keys[key + lane / 16 * 8 + lane % 8][depth + lane / 8 % 2 * 8]);
#pragma unroll
                for (int tile = 0; tile < warpTiles; ++tile) {
                    multiplyAdd<T>(scores[tile][key / 8], queries[tile], keys.x, keys.y);
                    multiplyAdd<T>(scores[tile][key / 8 + 1], queries[tile], keys.z, keys.w);
                }
            }
        }
    }

    __device__ void mask(Scores& scores, const AttentionProblem& p, int firstKey) const {
#pragma unroll
        for (int tile = 0; tile < warpTiles; ++tile) {
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const int position = shared.positions[rowOf(tile, i / 2)];
                const int key = firstKey + 2 * fragmentPair() + i % 2;
                const int earliest = p.windowStart(position) - key;
                const int latest = position - key;
#pragma unroll
                for (int group = 0; group < stepKeys / 8; ++group) {
                    if (group * 8 < earliest || group * 8 > latest) scores[tile][group][i] = -INFINITY;
                }
            }
        }
    }

    /// Turns scores into weights, and rescales what has been summed to the new maximum.
    __device__ void weigh(Scores& scores, float scale) {
#pragma unroll
        for (int tile = 0; tile < warpTiles; ++tile) {
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                float top = largest[tile][half];
#pragma unroll
                for (auto& group : scores[tile]) top = max(top, max(group[2 * half], group[2 * half + 1]));
                top = reduceLanes<1, 4>(top, Max{});
                const float shift = shiftFor(top) * scale;
                const float decay = powerOfTwo(largest[tile][half] * scale - shift);
                largest[tile][half] = top;
                total[tile][half] *= decay;
#pragma unroll
                for (int i = 2 * half; i < 2 * half + 2; ++i) {
#pragma unroll
                    for (auto& group : scores[tile])
                        total[tile][half] += group[i] = powerOfTwo(group[i] * scale - shift);
#pragma unroll
                    for (auto& group : sums[tile]) group[i] *= decay;
                }
            }
        }
    }

    __device__ void sumValues(const Scores& weights) {
        const int lane = laneIndex();
#pragma unroll
        for (int key = 0; key < stepKeys; key += 16) {
            uint4 packed[warpTiles];
#pragma unroll
            for (int tile = 0; tile < warpTiles; ++tile) {
                const auto& left = weights[tile][key / 8];
                const auto& right = weights[tile][key / 8 + 1];
                packed[tile] = {packPair<T>(left[0], left[1]), packPair<T>(left[2], left[3]),
                                packPair<T>(right[0], right[1]), packPair<T>(right[2], right[3])};
            }
#pragma unroll
            for (int depth = 0; depth < D; depth += 16) {
                const uint4 values = loadMatrices<true>(&shared.values[key + lane % 16][depth + lane / 16 * 8]);
#pragma unroll
                for (int tile = 0; tile < warpTiles; ++tile) {
                    multiplyAdd<T>(sums[tile][depth / 8], packed[tile], values.x, values.y);
                    multiplyAdd<T>(sums[tile][depth / 8 + 1], packed[tile], values.z, values.w);
                }
            }
        }
    }

    __device__ void addSink(const AttentionProblem& p, int head) {
#pragma unroll
        for (int i = 0; fragmentPair() == 0 && i < 2 * warpTiles; ++i)
            total[i / 2][i % 2] += sinkWeight<T>(p.sinks, head, largest[i / 2][i % 2] * baseTwoScale(p));
    }

    __device__ void store(T* y, int rowStride) const {
#pragma unroll
        for (int tile = 0; tile < warpTiles; ++tile) {
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const float scale = 1 / reduceLanes<1, 4>(total[tile][half], Sum{});
                if (shared.positions[rowOf(tile, half)] < 0) continue;
                auto* const pairs = reinterpret_cast<std::uint32_t*>(y + rowOf(tile, half) * rowStride);
#pragma unroll
                for (int group = 0; group < D / 8; ++group) {
                    const auto& sum = sums[tile][group];
                    pairs[group * 4 + fragmentPair()] = packPair<T>(sum[2 * half] * scale, sum[2 * half + 1] * scale);
                }
            }
        }
    }
};

template <class T, int D>
__global__ __launch_bounds__(threads, 2) void flashPrefillKernel(AttentionProblem p) {
    extern __shared__ uint4 memory[];
    auto& shared = reinterpret_cast<Tiles<T, D>&>(*memory);
    constexpr int stepKeys = Tiles<T, D>::stepKeys;
    constexpr int warpRows = Tiles<T, D>::warpRows;
    pdlWaitAndTrigger();

    // Late queries see the most keys, so they start first.
    const QueryBlock block =
        findQueryBlock(p, static_cast<int>((gridDim.x - 1 - blockIdx.x) / p.heads), Tiles<T, D>::blockRows);
    if (block.sequence < 0) return;
    const int head = static_cast<int>(blockIdx.x % p.heads);
    const int kvHead = head / (p.heads / p.kvHeads);
    const std::int64_t start = (std::int64_t{block.first} * p.heads + head) * D;

    const int row = warpIndex() * warpRows + laneIndex() % warpRows;
    int position = row < block.queries ? p.positions[block.first + row] : -1;
    if (!p.isLive(position)) position = -1;
    if (laneIndex() < warpRows) shared.positions[row] = position;
    const int length = reduceBlock(position, Max{}, -1) + 1;
    if (length == 0) return;
    const int lastOfWarp = __reduce_max_sync(wholeWarp, position);
    const KeySpan seenByAnyOfWarp{windowStartOfWarp(p, position), lastOfWarp + 1};
    const KeySpan seenByWholeWarp{p.windowStart(lastOfWarp), __reduce_min_sync(wholeWarp, position) + 1};
    const int begin = -reduceBlock(-seenByAnyOfWarp.begin, Max{}, -INT32_MAX) / stepKeys * stepKeys;

    const auto fetchStep = [&](auto& tile, int part, int firstKey) {
        fetchCached<threads>(tile, p, block.sequence, part, kvHead, {firstKey, length});
    };
    fetchTile<threads>(shared.queries, readyQueries<T>(p, block.first, head), queryStride(p), block.queries);
    fetchStep(shared.keys, keyPart, begin);

    WarpRows<T, D> rows{shared};
    for (int firstKey = begin; firstKey < length; firstKey += stepKeys) {
        const int nextKey = firstKey + stepKeys;
        const bool sees = nextKey > seenByAnyOfWarp.begin && firstKey < seenByAnyOfWarp.end;
        typename WarpRows<T, D>::Scores scores{};
        awaitSharedCopies();
        fetchStep(shared.values, valuePart, firstKey);
        if (sees) rows.score(scores);

        awaitSharedCopies();
        if (nextKey < length) fetchStep(shared.keys, keyPart, nextKey);
        if (!sees) continue;
        applySoftCap(reinterpret_cast<float (&)[sizeof scores / sizeof(float)]>(scores), p.tanhScale);
        if (firstKey < seenByWholeWarp.begin || nextKey > seenByWholeWarp.end) rows.mask(scores, p, firstKey);
        rows.weigh(scores, baseTwoScale(p));
        rows.sumValues(scores);
    }
    if (p.sinks != nullptr) rows.addSink(p, head);
    rows.store(static_cast<T*>(p.y) + start, p.heads * D);
}

}  // namespace

void launchFlashPrefill(const CudaQueue& queue, const AttentionProblem& p) {
    withTensorCoreHead(p, [&]<class T, int D>() {
        const std::int64_t queryBlocks = mostQueryBlocks(p, Tiles<T, D>::blockRows);
        launchKernel(queue, flashPrefillKernel<T, D>, {queryBlocks * p.heads, threads, sizeof(Tiles<T, D>)}, p);
    });
}

}  // namespace keel::kernels
