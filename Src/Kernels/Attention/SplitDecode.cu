// Decoding in one kernel: rotary, the cache update, attention, and the merge of its splits.
//
// A block takes one split of one key head's history, for up to eight of the queries that share it. Its warps take
// 16 keys at a time, straight from the cache into tensor-core registers, with keys as the rows of the product and
// heads as its columns. The warps merge through shared memory, and the splits through scratch, by whichever block
// ends last.

#include "Kernels/Attention/AttentionCuda.cuh"
#include "Kernels/Cuda/Fetch.cuh"
#include "Kernels/Cuda/TensorCores.cuh"

namespace keel::kernels {
namespace {

constexpr int warps = 8;
constexpr int threads = warps * warpLanes;
constexpr int tileKeys = 16;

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

/// The keys of a split, once the length is known. Short histories use fewer splits than the grid has.
struct KeyRange {
    int splits;
    int begin;
    int end;

    __device__ KeyRange(const AttentionProblem& p, int split, int length) {
        const int keys = roundUp(ceilDiv(length, min(p.splits, ceilDiv(length, keysPerSplit))), tileKeys);
        splits = ceilDiv(length, keys);
        begin = split * keys;
        end = min(length, begin + keys);
    }
};

template <class T, int D>
struct Shared {
    static constexpr int keyRow = headsPerSplitBlock;
    static constexpr int valueRow = keyRow + 1;

    alignas(16) T fresh[valueRow + 1][D];  ///< The row's turned queries, and then its key and its value.
    float partials[headsPerSplitBlock][warps][partialWidth(D)];
    bool endsLast;
};

/// Warms L2 with the block's keys and values. The predecessor may yet change the position, which costs only time.
template <class T, int D>
__device__ void prefetchHistory(const AttentionProblem& p, const Share& share) {
    const int position = __ldcg(p.positions + share.row);
    if (!p.isLive(position)) return;
    const KeyRange range{p, share.split, position + 1};
    for (int key = range.begin + threadIdx.x; key < min(range.end, range.begin + keysPerSplit); key += threads) {
        const int page = __ldcg(p.pageTable + share.row * p.pagesPerSequence + key / pageTokens);
        for (int part = keyPart; part <= valuePart; ++part) {
            const T* const head =
                static_cast<const T*>(p.cache) + p.cacheIndex(page, part, share.kvHead, key % pageTokens);
            for (int e = 0; e < D; e += cacheLineBytes / sizeof(T)) prefetchToL2(head + e);
        }
    }
}

template <class T, int D>
__device__ void stageRow(const AttentionProblem& p, const Share& share, int position, Shared<T, D>& shared) {
    const T* const qkv = static_cast<const T*>(p.qkv) + share.row * (p.heads + 2 * p.kvHeads) * D;
    for (int item = threadIdx.x; item < (share.heads + 2) * (D / 2); item += threads) {
        const int index = item / (D / 2);
        const int part = index - share.heads;  // Negative for a query.
        const int head = part < 0 ? share.firstHead + index : p.heads + part * p.kvHeads + share.kvHead;
        turnPairs<T, 1>(qkv + head * D, shared.fresh[part < 0 ? index : shared.keyRow + part], D, item % (D / 2),
                        position, part == valuePart ? nullptr : p.frequencies);
    }
    __syncthreads();
}

/// One warp's running softmax. A lane holds eight adjacent elements out of every 32; a dot product does not mind
/// their order, so no shuffle is needed to match the order that the instruction names.
template <class T, int D>
struct WarpKeys {
    static constexpr int chunks = D / 32;
    using HeadRow = uint4[chunks];

    HeadRow query{};
    float sums[chunks][2][4]{};
    float largest[2]{-INFINITY, -INFINITY};  ///< For heads 2 * fragmentPair() and the next.
    float total[2]{};

    __device__ static void load(HeadRow& to, const T* from) {
#pragma unroll
        for (int chunk = 0; chunk < chunks; ++chunk) {
            to[chunk] = reinterpret_cast<const uint4*>(from)[chunk * 4 + fragmentPair()];
        }
    }

    /// Index 0 is the lane's key in the upper half of the tile, and 1 in the lower.
    __device__ void attend(const HeadRow (&keys)[2], const HeadRow (&values)[2], const bool (&live)[2], float scale) {
        float scores[4]{};
#pragma unroll
        for (int c = 0; c < chunks; ++c) {
            multiplyAdd<T>(scores, {keys[0][c].x, keys[1][c].x, keys[0][c].y, keys[1][c].y}, query[c].x, query[c].y);
            multiplyAdd<T>(scores, {keys[0][c].z, keys[1][c].z, keys[0][c].w, keys[1][c].w}, query[c].z, query[c].w);
        }
#pragma unroll
        for (int head = 0; head < 2; ++head) {
            const float upper = live[0] ? scores[head] * scale : -INFINITY;
            const float lower = live[1] ? scores[head + 2] * scale : -INFINITY;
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

    __device__ void publish(Shared<T, D>& shared) const {
        const int firstElement = fragmentRow() / 2 * 8 + fragmentRow() % 2;
#pragma unroll
        for (int head = 0; head < 2; ++head) {
            float* const partial = shared.partials[2 * fragmentPair() + head][warpIndex()];
#pragma unroll
            for (int i = 0; i < 4 * chunks; ++i) {
                partial[i / 4 * 32 + firstElement + i % 4 * 2] = sums[i / 4][i / 2 % 2][i % 2 * 2 + head];
            }
            const float weight = reduceLanes<4>(total[head], Sum{});
            if (fragmentRow() == 0) {
                partial[D] = largest[head];
                partial[D + 1] = weight;
            }
        }
    }
};

struct Merged {
    float sum = 0;
    float largest = -INFINITY;
    float total = 0;
};

/// Merges one element over consecutive partial results.
template <int D, class Load>
__device__ Merged merge(const float* partials, int count, int element, Load load) {
    Merged merged;
#pragma unroll 8
    for (int i = 0; i < count; ++i) merged.largest = max(merged.largest, load(partials + i * partialWidth(D) + D));
#pragma unroll 8
    for (int i = 0; i < count; ++i) {
        const float* const partial = partials + i * partialWidth(D);
        const float weight = powerOfTwo(load(partial + D) - merged.largest);
        merged.sum += weight * load(partial + element);
        merged.total += weight * load(partial + D + 1);
    }
    return merged;
}

template <class T, int D>
__device__ void attendToRange(const AttentionProblem& p, const Share& share, const KeyRange& range, int position,
                              Shared<T, D>& shared) {
    WarpKeys<T, D> warp;
    if (fragmentRow() < share.heads) warp.load(warp.query, shared.fresh[fragmentRow()]);
    for (int first = range.begin + warpIndex() * tileKeys; first < range.end; first += warps * tileKeys) {
        const T* const firstKey = cached<T>(p, share.row, keyPart, share.kvHead, first);
        const T* const firstValue = firstKey + p.cacheIndex(0, valuePart, 0, 0);
        typename WarpKeys<T, D>::HeadRow keys[2];
        typename WarpKeys<T, D>::HeadRow values[2];
        bool live[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            // The fresh row also stands in past the end, where the cache may hold NaN and a zero weight would not help.
            const int key = half * 8 + fragmentRow();
            const bool isCached = first + key < position;
            warp.load(keys[half], isCached ? firstKey + key * D : shared.fresh[shared.keyRow]);
            warp.load(values[half], isCached ? firstValue + key * D : shared.fresh[shared.valueRow]);
            live[half] = first + key <= position;
        }
        warp.attend(keys, values, live, baseTwoScale(p));
    }
    warp.publish(shared);
    __syncthreads();
}

template <class T, int D>
__global__ __launch_bounds__(threads, 2) void splitDecodeKernel(AttentionProblem p) {
    __shared__ Shared<T, D> shared;
    const Share share{p};
    admitSuccessor();
    prefetchHistory<T, D>(p, share);
    awaitPredecessor();

    const std::int64_t firstHead = share.row * p.heads + share.firstHead;
    T* const y = static_cast<T*>(p.y) + firstHead * D;
    const auto forEachElement = [&](auto visit) {
        for (int item = threadIdx.x; item < share.heads * D; item += threads) visit(item / D, item % D);
    };
    const int position = p.positions[share.row];
    if (!p.isLive(position)) {
        if (share.split == 0) forEachElement([&](int head, int e) { storeElement<T>(y, head * D + e, 0); });
        return;
    }
    const KeyRange range{p, share.split, position + 1};
    if (share.split >= range.splits) return;

    stageRow(p, share, position, shared);
    attendToRange(p, share, range, position, shared);
    if (share.split == 0 && share.firstHead % (p.heads / p.kvHeads) == 0 && threadIdx.x < 2 * D) {
        const int part = threadIdx.x / D;
        cached<T>(p, share.row, part, share.kvHead, position)[threadIdx.x % D] =
            shared.fresh[shared.keyRow + part][threadIdx.x % D];
    }

    const auto splitsOf = [&](int head) { return p.partials + (firstHead + head) * p.splits * partialWidth(D); };
    forEachElement([&](int head, int e) {
        const Merged merged = merge<D>(shared.partials[head][0], warps, e, [](const float* at) { return *at; });
        if (range.splits == 1) return storeElement<T>(y, head * D + e, merged.sum / merged.total);
        float* const partial = splitsOf(head) + share.split * partialWidth(D);
        partial[e] = merged.sum;
        if (e < 2) partial[D + e] = e == 0 ? merged.largest : merged.total;
    });
    if (range.splits == 1) return;

    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        shared.endsLast = atomicInc(p.arrivals + firstHead, range.splits - 1) == range.splits - 1;  // Wraps to zero.
        __threadfence();
    }
    __syncthreads();
    if (!shared.endsLast) return;
    forEachElement([&](int head, int e) {
        const Merged merged = merge<D>(splitsOf(head), range.splits, e, [](const float* at) { return __ldcg(at); });
        storeElement<T>(y, head * D + e, merged.sum / merged.total);
    });
}

}  // namespace

void launchSplitDecode(const CudaQueue& queue, const AttentionProblem& p) {
    const LaunchShape shape{.blocks = p.rows * p.kvHeads * splitBlocksPerKvHead(p) * p.splits,
                            .threads = threads,
                            .sharesMultiprocessor = !getenv("KA")};
    withTensorCoreHead(p, [&]<class T, int D>() { launchKernel(queue, splitDecodeKernel<T, D>, shape, p); });
}

}  // namespace keel::kernels
