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
    alignas(8) float partials[headsPerSplitBlock][warps][partialWidth(D)];
    bool endsLast;
};

/// A thread's pairs of the row's queries, key and value. They share one angle, which is ready before the row is.
template <class T, int D>
class FreshRow {
public:
    __device__ FreshRow(const AttentionProblem& p, int position) {
        if (p.frequencies != nullptr) sincospif(rotaryHalfTurns(position, p.frequencies[pair()]), &sine_, &cosine_);
    }

    __device__ void stage(const AttentionProblem& p, const Share& share, Shared<T, D>& shared) const {
        constexpr int headsAtOnce = threads / (D / 2);
        constexpr int rounds = ceilDiv(headsPerSplitBlock + 2, headsAtOnce);
        const T* const qkv = static_cast<const T*>(p.qkv) + share.row * (p.heads + 2 * p.kvHeads) * D + pair();
        const auto partOf = [&](int round) {
            return round * headsAtOnce + static_cast<int>(threadIdx.x) / (D / 2) - share.heads;
        };
        T halves[rounds][2];
#pragma unroll
        for (int round = 0; round < rounds; ++round) {
            const int part = min(partOf(round), +valuePart);  // Negative for a query.
            const int head =
                part < 0 ? share.firstHead + share.heads + part : p.heads + part * p.kvHeads + share.kvHead;
            halves[round][0] = qkv[head * D];
            halves[round][1] = qkv[head * D + D / 2];
        }
#pragma unroll
        for (int round = 0; round < rounds; ++round) {
            const int part = partOf(round);
            if (part > valuePart || threadIdx.x >= headsAtOnce * (D / 2)) break;
            const float sine = part == valuePart ? 0 : sine_;
            const float cosine = part == valuePart ? 1 : cosine_;
            const auto low = static_cast<float>(halves[round][0]);
            const auto high = static_cast<float>(halves[round][1]);
            T* const to = shared.fresh[part < 0 ? share.heads + part : shared.keyRow + part];
            storeElement<T>(to, pair(), low * cosine - high * sine);
            storeElement<T>(to, pair() + D / 2, high * cosine + low * sine);
        }
        __syncthreads();
    }

private:
    __device__ static int pair() { return threadIdx.x % (D / 2); }

    float sine_ = 0;
    float cosine_ = 1;
};

/// One warp's running softmax. A lane holds eight adjacent elements out of every 32; a dot product does not mind
/// their order, so no shuffle is needed to match the order that the instruction names.
template <class T, int D>
struct WarpKeys {
    static constexpr int chunks = D / 32;
    using HeadRow = uint4[chunks];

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
    __device__ void attend(const T* queryRow, const HeadRow (&keys)[2], const HeadRow (&values)[2],
                           const bool (&live)[2], float scale) {
        HeadRow query;  // Read again each time, which frees its registers while the next keys arrive.
        load(query, queryRow);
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

    __device__ void publish(Shared<T, D>& shared, int heads) const {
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
                partial[D] = largest[head];
                partial[D + 1] = weight;
            }
        }
    }
};

/// Two adjacent elements of a head, and the head's largest score and total weight.
struct Merged {
    float2 sums{};
    float largest = -INFINITY;
    float total = 0;

    template <class T>
    __device__ void storeTo(T* pair) const {
        *reinterpret_cast<std::uint32_t*>(pair) = packPair<T>(__fdividef(sums.x, total), __fdividef(sums.y, total));
    }
};

/// Merges consecutive partial results, eight at a time so that their loads are in flight together.
template <int D, class Load>
__device__ Merged merge(const float* partials, int count, int element, Load load) {
    constexpr int batch = 8;
    Merged merged;
#pragma unroll 1
    for (int first = 0; first < count; first += batch) {
        float2 sums[batch];
        float2 weights[batch];
        float top = merged.largest;  // It ends up finite, since the first partial has a key.
#pragma unroll
        for (int i = 0; i < batch; ++i) {
            const float* const partial = partials + min(first + i, count - 1) * partialWidth(D);
            sums[i] = load(reinterpret_cast<const float2*>(partial + element));
            weights[i] = load(reinterpret_cast<const float2*>(partial + D));
            top = max(top, weights[i].x);
        }
        const float decay = powerOfTwo(merged.largest - top);
        merged = {{merged.sums.x * decay, merged.sums.y * decay}, top, merged.total * decay};
#pragma unroll
        for (int i = 0; i < batch; ++i) {
            const float scale = first + i < count ? powerOfTwo(weights[i].x - top) : 0;
            merged.sums = {merged.sums.x + scale * sums[i].x, merged.sums.y + scale * sums[i].y};
            merged.total += scale * weights[i].y;
        }
    }
    return merged;
}

/// Sixteen keys and their values, in a warp's registers.
template <class T, int D>
struct KeyTile {
    using Warp = WarpKeys<T, D>;

    typename Warp::HeadRow keys[2];
    typename Warp::HeadRow values[2];

    __device__ void loadCached(const AttentionProblem& p, const T* firstKey, int first, int position) {
        const int toValues = p.kvHeads * pageTokens * D;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int key = half * 8 + fragmentRow();
            if (first + key >= position) continue;
            Warp::load(keys[half], firstKey + key * D);
            Warp::load(values[half], firstKey + toValues + key * D);
        }
    }

    /// The fresh row also stands in past the end, where the cache may hold NaN and a zero weight would not help.
    __device__ void attend(Warp& warp, const Shared<T, D>& shared, const T* queryRow, int first, int position,
                           float scale) {
        bool live[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int key = first + half * 8 + fragmentRow();
            live[half] = key <= position;
            if (key < position) continue;
            Warp::load(keys[half], shared.fresh[shared.keyRow]);
            Warp::load(values[half], shared.fresh[shared.valueRow]);
        }
        warp.attend(queryRow, keys, values, live, scale);
    }
};

/// Warms L2 with a warp's next few tiles.
template <class T, int D>
__device__ void prefetchTiles(const AttentionProblem& p, const Share& share, int first, int end) {
    for (int tile = 0; tile < 3 && first < end; ++tile, first += warps * tileKeys) {
        const T* const head =
            cached<T>(p, share.row, laneIndex() / tileKeys, share.kvHead, first) + laneIndex() % tileKeys * D;
        for (int e = 0; e < D; e += cacheLineBytes / sizeof(T)) prefetchToL2(head + e);
    }
}

template <class T, int D>
__global__ __launch_bounds__(threads, 2) void splitDecodeKernel(AttentionProblem p) {
    __shared__ Shared<T, D> shared;
    const Share share{p};
    const std::int64_t firstHead = share.row * p.heads + share.firstHead;
    T* const y = static_cast<T*>(p.y) + firstHead * D;
    const auto forEachPair = [&](auto visit) {
#pragma unroll 1
        for (unsigned item = 2 * threadIdx.x; item < share.heads * D; item += 2 * threads) visit(item / D, item % D);
    };

    // Spare blocks leave at once. The first split always awaits, which orders the whole grid.
    const int position = p.positions[share.row];
    if (!p.isLive(position)) {
        if (share.split > 0) return;
        takeTurn();
        return forEachPair([&](int head, int e) { Merged{.total = 1}.storeTo(y + head * D + e); });
    }
    const KeyRange range{p, share.split, position + 1};
    if (share.split >= range.splits) return;

    // All that does not need the new row is done while the predecessor makes it.
    int first = range.begin + warpIndex() * tileKeys;
    KeyTile<T, D> tile;
    const auto keysFrom = [&](int key) { return cached<T>(p, share.row, keyPart, share.kvHead, min(key, position)); };
    if (first < range.end) tile.loadCached(p, keysFrom(first), first, position);
    const T* nextKeys = keysFrom(first + warps * tileKeys);
    prefetchTiles<T, D>(p, share, first + warps * tileKeys, range.end);
    const FreshRow<T, D> fresh{p, position};
    const bool blockAppends = share.split == 0 && share.firstHead % (p.heads / p.kvHeads) == 0;
    const bool appends = blockAppends && warpIndex() == warps - 1;
    T* const newKey = keysFrom(position);
    awaitPredecessor();

    fresh.stage(p, share, shared);
    if (appends) {
        for (int pack = laneIndex(); pack < 2 * D / 8; pack += warpLanes) {
            reinterpret_cast<uint4*>(newKey + pack / (D / 8) * p.kvHeads * pageTokens * D)[pack % (D / 8)] =
                reinterpret_cast<const uint4*>(shared.fresh[shared.keyRow])[pack];
        }
    }

    WarpKeys<T, D> warp;
    const T* const queryRow = shared.fresh[min(fragmentRow(), share.heads - 1)];  // Spare columns repeat the last head.
    while (first < range.end) {
        tile.attend(warp, shared, queryRow, first, position, baseTwoScale(p));
        first += warps * tileKeys;
        if (first >= range.end) break;
        tile.loadCached(p, nextKeys, first, position);
        nextKeys = keysFrom(first + warps * tileKeys);
    }
    if (appends) __threadfence();
    if (appends || !blockAppends) admitSuccessor();
    warp.publish(shared, share.heads);
    __syncthreads();

    const auto splitsOf = [&](int head) { return p.partials + (firstHead + head) * p.splits * partialWidth(D); };
    forEachPair([&](int head, int e) {
        const Merged merged = merge<D>(shared.partials[head][0], warps, e, [](const float2* at) { return *at; });
        if (range.splits == 1) return merged.storeTo(y + head * D + e);
        float* const partial = splitsOf(head) + share.split * partialWidth(D);
        *reinterpret_cast<float2*>(partial + e) = merged.sums;
        if (e == 0) *reinterpret_cast<float2*>(partial + D) = {merged.largest, merged.total};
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
    forEachPair([&](int head, int e) {
        const Merged merged = merge<D>(splitsOf(head), range.splits, e, [](const float2* at) { return __ldcg(at); });
        merged.storeTo(y + head * D + e);
    });
}

}  // namespace

void launchSplitDecode(const CudaQueue& queue, const AttentionProblem& p) {
    const LaunchShape shape{.blocks = p.rows * p.kvHeads * splitBlocksPerKvHead(p) * p.splits,
                            .threads = threads,
                            .sharesMultiprocessor = true};
    withTensorCoreHead(p, [&]<class T, int D>() { launchKernel(queue, splitDecodeKernel<T, D>, shape, p); });
}

}  // namespace keel::kernels
