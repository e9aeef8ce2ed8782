// Split-KV decoding (flash decoding) in one kernel: the heads' norms, the rotary embedding, the KV cache update,
// attention, and the merge of its splits.
//
// A block takes one split of one key head's window, for up to eight of the queries that share it. Its warps take 16
// keys at a time, straight from the cache into mma.sync fragments, with keys as the rows of the product and heads as
// its columns. The warps merge through shared memory, and the splits through scratch, by whichever block ends last.
//
// For a short history that merge would take longer than the rest. So each block then takes all the keys, and only a
// slice of the values.

#include "Kernels/Attention/DecodeRow.cuh"

namespace keel::kernels {
namespace decode {
namespace {

constexpr int tileKeys = splitTileKeys;

template <int D>
constexpr bool hasSlices = D == 64 || D == 128;
constexpr int sliceWidth = 32;
constexpr int mostSlicedKeys = 448;
/// Each slice reads all the keys again, which pays only while the card is mostly idle.
constexpr int mostSlicedBlocks = 64;

template <class T, int D>
struct Shared {
    StagedRow<T, D> fresh;
    union {
        WarpResults<D> results;
        WarpResults<D, sliceWidth> sliceResults;
    };
};

/// Stands in for a page that the cache lacks, so that the loads need no branch. It has room for the largest heads.
__device__ uint4 zeroTile[tileKeys][256 / 8];

/// Sixteen keys and their values, or the part of each that starts at `slice`, in a warp's registers.
template <class T, int D, int V = D>
struct KeyTile {
    using Warp = WarpKeys<T, D, V>;

    typename Warp::HeadRow keys[2];
    typename Warp::ValueRow values[2];

    __device__ void loadCached(const AttentionProblem& p, const T* firstKey, int first, int position, int slice = 0) {
        const int toValues = firstKey != nullptr ? p.kvHeads * pageTokens * D : 0;
        if (firstKey == nullptr) firstKey = reinterpret_cast<const T*>(zeroTile);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int key = half * 8 + fragmentRow();
            if (first + key >= position) continue;
            Warp::load(keys[half], firstKey + key * D);
            Warp::load(values[half], firstKey + toValues + key * D + slice);
        }
    }

    /// The fresh row also stands in past the end, where the cache may hold NaN and a zero weight would not help.
    __device__ void attend(Warp& warp, const AttentionProblem& p, const StagedRow<T, D>& fresh, const T* queryRow,
                           int first, int position, int slice = 0) {
        bool live[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int key = first + half * 8 + fragmentRow();
            live[half] = static_cast<unsigned>(position - key) < p.window;
            if (key < position) continue;
            Warp::load(keys[half], fresh.heads[fresh.key]);
            Warp::load(values[half], fresh.heads[fresh.value] + slice);
        }
        warp.attend(p, queryRow, keys, values, [&](int half, int) { return live[half]; });
    }
};

/// By one warp.
template <class T, int D>
__device__ void append(const AttentionProblem& p, const StagedRow<T, D>& fresh, T* newKey) {
    for (int pack = laneIndex(); pack < 2 * D / 8; pack += warpLanes) {
        reinterpret_cast<uint4*>(newKey + pack / (D / 8) * p.kvHeads * pageTokens * D)[pack % (D / 8)] =
            reinterpret_cast<const uint4*>(fresh.heads[fresh.key])[pack];
    }
}

/// The block's split numbers its slice. The one after the last only appends, so that the fence holds nothing up.
template <class T, int D>
__device__ void attendToSlice(const AttentionProblem& p, const Share& share, int start, int position, bool mayAppend,
                              Shared<T, D>& shared) {
    constexpr int blockKeys = warps<D> * tileKeys;
    constexpr int depth = 2;
    const int slice = share.split * sliceWidth;
    if (slice > D || (slice == D && !mayAppend)) return;
    const auto keysFrom = [&](int key) { return cached<T>(p, share.row, keyPart, share.kvHead, min(key, position)); };
    int first = slice < D ? start + warpIndex() * tileKeys : position + 1;
    KeyTile<T, D, sliceWidth> tiles[depth];
    const T* nextKeys[depth];
#pragma unroll
    for (int i = 0; i < depth; ++i) {
        tiles[i].loadCached(p, keysFrom(first + i * blockKeys), first + i * blockKeys, position, slice);
        nextKeys[i] = keysFrom(first + (depth + i) * blockKeys);
    }
    prefetchTiles<T, D>(p, share.row, share.kvHead, first + depth * blockKeys, position);
    const FreshRow<T, D> fresh{p, share, position};
    const Sinks<T> sinks{p, 0, [&](int column) { return share.firstHead + min(column, share.heads - 1); }};
    T* const newKey = keysFrom(position);
    pdlWait();
    // The next kernel's weights would hold up any keys that are still to be asked for.
    if (slice < D && start + depth * blockKeys > position) pdlTrigger();

    fresh.stage(shared.fresh);
    if (slice == D) {
        if (warpIndex() > 0 || newKey == nullptr) return;
        append(p, shared.fresh, newKey);
        __threadfence();
        __syncwarp();
        return pdlTrigger();
    }
    if (newKey == nullptr) [[unlikely]]
        shared.fresh.zeroKeyAndValue();
    WarpKeys<T, D, sliceWidth> warp{sinks};
    const T* const queryRow = shared.fresh.heads[min(fragmentRow(), share.heads - 1)];
    while (first <= position) {
#pragma unroll
        for (int i = 0; i < depth; ++i, first += blockKeys) {
            if (first > position) break;
            tiles[i].attend(warp, p, shared.fresh, queryRow, first, position, slice);
            if (first + depth * blockKeys > position) continue;
            tiles[i].loadCached(p, nextKeys[i], first + depth * blockKeys, position, slice);
            if (first + (depth + 1) * blockKeys > position) pdlTrigger();
            nextKeys[i] = keysFrom(first + 2 * depth * blockKeys);
        }
    }
    warp.finishSlice(shared.sliceResults, share.heads,
                     static_cast<T*>(p.y) + (share.row * p.heads + share.firstHead) * D + slice);
}

template <class T, int D, bool IsLean>
__global__ __launch_bounds__(threads<D>, 2) void splitDecodeKernel(AttentionProblem p, bool maySlice) {
    __shared__ Shared<T, D> shared;
    if constexpr (IsLean) makeLean<D>(p);
    constexpr int blockKeys = warps<D> * tileKeys;
    const Share share{p};
    const int position = p.positions[share.row];
    if (!p.isLive(position)) return zeroPadding<T, D>(p, share);
    const bool mayAppend = !p.isStored && share.firstHead % (p.heads / p.kvHeads) == 0;
    if constexpr (hasSlices<D>) {
        const int start = p.windowStart(position) & -tileKeys;
        if (maySlice && position - start < mostSlicedKeys)
            return attendToSlice(p, share, start, position, mayAppend, shared);
    }
    const KeyRange<D> range{p, share.split, p.splits, position, position};
    if (share.split >= range.splits) return;

    // All that does not need the new row is done while the previous kernel makes it (PDL).
    int first = range.begin + warpIndex() * tileKeys;
    KeyTile<T, D> tile;
    const auto keysFrom = [&](int key) { return cached<T>(p, share.row, keyPart, share.kvHead, min(key, position)); };
    if (first < range.end) tile.loadCached(p, keysFrom(first), first, position);
    const T* nextKeys = keysFrom(first + blockKeys);
    prefetchTiles<T, D>(p, share.row, share.kvHead, first + blockKeys, range.end);
    const FreshRow<T, D> fresh{p, share, position};
    const Sinks<T> sinks{p, share.split, [&](int column) { return share.firstHead + min(column, share.heads - 1); }};
    const bool blockAppends = mayAppend && share.split == 0;
    const bool appends = blockAppends && warpIndex() == warps<D> - 1;
    T* const newKey = keysFrom(position);
    pdlWait();

    fresh.stage(shared.fresh);
    if (newKey == nullptr) [[unlikely]] {
        shared.fresh.zeroKeyAndValue();
    } else if (appends) {
        append(p, shared.fresh, newKey);
    }

    WarpKeys<T, D> warp{sinks};
    // Spare columns repeat the last head.
    const T* const queryRow = shared.fresh.heads[min(fragmentRow(), share.heads - 1)];
    while (first < range.end) {
        tile.attend(warp, p, shared.fresh, queryRow, first, position);
        first += blockKeys;
        if (first >= range.end) break;
        tile.loadCached(p, nextKeys, first, position);
        nextKeys = keysFrom(first + blockKeys);
    }
    if (appends) __threadfence();
    if (appends || !blockAppends) pdlTrigger();
    warp.finish(p, shared.results, share.heads, share.split, range.splits,
                [&](int head) { return share.row * p.heads + share.firstHead + head; });
}

}  // namespace
}  // namespace decode

void launchSplitDecode(const CudaQueue& queue, const AttentionProblem& p) {
    using namespace decode;
    withTensorCoreHead(p, [&]<class T, int D>() {
        const auto kernel = suitsLeanForm(p) ? splitDecodeKernel<T, D, hasLeanForm<D>> : splitDecodeKernel<T, D, false>;
        LaunchShape shape = splitShape<D>(p);
        const std::int64_t shares = shape.blocks / p.splits;
        const bool maySlice = hasSlices<D> && shares * D / sliceWidth <= mostSlicedBlocks;
        if (maySlice) shape.blocks = std::max(shape.blocks, shares * (D / sliceWidth + 1));
        launchKernel(queue, kernel, shape, p, maySlice);
    });
}

}  // namespace keel::kernels
