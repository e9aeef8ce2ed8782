// Split-KV attention in one kernel for a pass of very few rows, such as a check of speculated tokens.
//
// It is SplitDecode.cu, but the columns of a block's products are the heads of neighbouring rows of one sequence. A row
// may see what any other row stores, and blocks cannot wait for each other. So every block stores its key head of all
// the rows, to the same bits, and then reads them from the cache.

#include <cuda_fp8.h>

#include "Kernels/Attention/Fp8Cache.cuh"
#include "Kernels/Attention/Heads.cuh"
#include "Kernels/Attention/SplitKeys.cuh"

namespace keel::kernels {
namespace decode {
namespace {

static_assert(mostSplitRows == headsPerSplitBlock, "A warp takes a row for each column that it takes.");

/// A warp's way of preparing one head. It is made before the head is ready.
template <class T, int D>
class HeadRecipe {
public:
    static constexpr int rounds = ceilDiv(D / 2, warpLanes);

    /// A lane's pairs of a head. A thread waits for a load only once it widens the result.
    struct Stored {
        T pairs[rounds][2];
    };
    struct Head {
        float pairs[rounds][2];
    };

    HeadRecipe() = default;
    __device__ HeadRecipe(const AttentionProblem& p, const HeadNorm& norm, int position, bool isLong, float factor) {
        if (p.normalizesHeads()) gains_ = load(p, static_cast<const T*>(norm.gain));
        forEachPair([&](int i, int pair) {
            const float2 turn = turnOrRest(p.rotation, pair, position, isLong);
            turns_[i] = {turn.x * factor, turn.y * factor};
        });
    }

    __device__ static Stored load(const AttentionProblem& p, const T* head) {
        Stored stored{};
        forEachElement(p, [&](int i, int half, int e) { stored.pairs[i][half] = head[e]; });
        return stored;
    }

    /// With no gains, the offset is the gain.
    __device__ static Head normalized(const Stored& stored, const HeadNorm& norm, const Stored& gains = {}) {
        Head head{};
        forEachPair([&](int i, int) {
            for (int half = 0; half < 2; ++half) head.pairs[i][half] = static_cast<float>(stored.pairs[i][half]);
        });
        if (!norm.applies()) return head;
        float squares = 0;
        for (const auto& pair : head.pairs) squares += pair[0] * pair[0] + pair[1] * pair[1];
        const float scale = rsqrtf(reduceLanes(squares, Sum{}) * (1.0F / D) + norm.epsilon);
        forEachPair([&](int i, int) {
            for (int half = 0; half < 2; ++half)
                head.pairs[i][half] *= scale * (static_cast<float>(gains.pairs[i][half]) + norm.gainOffset);
        });
        return head;
    }

    __device__ Head prepared(const Stored& stored, const HeadNorm& norm) const {
        Head head = normalized(stored, norm, gains_);
        forEachPair([&](int i, int) {
            const auto [low, high] = head.pairs[i];
            head.pairs[i][0] = low * turns_[i].x - high * turns_[i].y;
            head.pairs[i][1] = high * turns_[i].x + low * turns_[i].y;
        });
        return head;
    }

    __device__ static void store(const AttentionProblem& p, T* to, const Head& head) {
        forEachElement(p, [&](int i, int half, int e) { storeElement<T>(to, e, head.pairs[i][half]); });
    }

    __device__ static void storeInCache(const AttentionProblem& p, std::int32_t page, int part, int kvHead, int token,
                                        const Head& head) {
        const std::int64_t index = p.cacheIndex(page, part, kvHead, token);
        if (!p.cachesFp8()) return store(p, static_cast<T*>(p.cache) + index, head);
        std::uint32_t largest = 0;
        for (const auto& pair : head.pairs) largest = max(largest, max(magnitudeBits(pair[0]), magnitudeBits(pair[1])));
        const Fp8HeadScale scale = Fp8HeadScale::fitting(__reduce_max_sync(wholeWarp, largest));
        std::uint8_t* const codes = static_cast<std::uint8_t*>(p.cache) + index;
        forEachElement(
            p, [&](int i, int half, int e) { codes[e] = __nv_fp8_e4m3{head.pairs[i][half] * scale.inverse()}.__x; });
        if (laneIndex() == 0) codes[p.codesToScale(part, kvHead, token)] = scale.biasedExponent;
    }

private:
    template <class Visit>
    __device__ static void forEachPair(Visit visit) {
#pragma unroll
        for (int i = 0; i < rounds; ++i) {
            if (const int pair = i * warpLanes + laneIndex(); pair < D / 2) visit(i, pair);
        }
    }

    template <class Visit>
    __device__ static void forEachElement(const AttentionProblem& p, Visit visit) {
        forEachPair([&](int i, int pair) {
            visit(i, 0, p.rotation.lowOf(pair));
            visit(i, 1, p.rotation.highOf(pair, D));
        });
    }

    Stored gains_{};
    float2 turns_[rounds]{};
};

__device__ int ofLane(int value, int lane) {
    return __shfl_sync(wholeWarp, value, lane);
}

/// The rows of the pass, one to a lane.
struct PassRow {
    int sequence = -1;
    int position = 0;
    std::int32_t page = -1;  ///< Where it is to be stored.

    __device__ explicit PassRow(const AttentionProblem& p) {
        const int row = laneIndex();
        const int stated = row < p.rows ? p.positions[row] : -1;
        const int offset = p.offsetOf(min(row, p.sequences));
        int owner = -1;
        for (int s = 0; s <= p.sequences; ++s) owner += ofLane(offset, s) <= row ? 1 : 0;
        if (owner < 0 || owner == p.sequences || !p.isLive(stated)) return;
        sequence = owner;
        position = stated;
        if (!p.isStored) page = pageOf(p, sequence, position);
    }
};

/// Sixteen keys and their values, in a warp's registers.
template <class T, int D>
struct CachedTile {
    using Warp = WarpKeys<T, D>;

    typename Warp::HeadRow heads[2][2];  ///< By CachePart, and then by half.

    /// The last key also stands in past the end, where the cache may hold NaN and a zero weight would not help.
    __device__ void load(const AttentionProblem& p, std::int32_t page, int kvHead, int first, int last) {
        if (!p.hasPage(page)) [[unlikely]] {
            *this = {};
            return;
        }
        const auto tokenOf = [&](int i) { return min(first + i % 2 * 8 + fragmentRow(), last) & (pageTokens - 1); };
        const auto indexOf = [&](int i) { return p.cacheIndex(page, i / 2, kvHead, tokenOf(i)); };
        if (!p.cachesFp8()) {
#pragma unroll
            for (int i = 0; i < 4; ++i) Warp::load(heads[i / 2][i % 2], static_cast<const T*>(p.cache) + indexOf(i));
            return;
        }
        uint2 codes[4][Warp::chunks];
        std::uint8_t scales[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const std::uint8_t* const from = static_cast<const std::uint8_t*>(p.cache) + indexOf(i);
            scales[i] = from[p.codesToScale(i / 2, kvHead, tokenOf(i))];
#pragma unroll
            for (int c = 0; c < Warp::chunks; ++c)
                codes[i][c] = reinterpret_cast<const uint2*>(from)[c * 4 + fragmentPair()];
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
#pragma unroll
            for (int c = 0; c < Warp::chunks; ++c)
                heads[i / 2][i % 2][c] = widenPack<T>(codes[i][c], fp8Multiplier<T>(scales[i]));
        }
    }
};

template <class T, int D>
struct Shared {
    alignas(16) T queries[headsPerSplitBlock][D];
    int heads[headsPerSplitBlock];  ///< Counted through all of y's rows, or -1 for a spare column.
    WarpResults<D> results;
};

template <class T, int D, bool IsLean>
__global__ __launch_bounds__(threads<D>, 2) void splitSpansKernel(AttentionProblem p) {
    __shared__ Shared<T, D> shared;
    if constexpr (IsLean) makeLean<D>(p);
    using Recipe = HeadRecipe<T, D>;
    constexpr int blockKeys = warps<D> * splitTileKeys;
    constexpr int turns = headsPerSplitBlock / warps<D>;
    const Share share{p};
    const int row = static_cast<int>(share.row);
    const PassRow rows{p};
    const int sequence = ofLane(rows.sequence, row);
    if (sequence < 0) return zeroPadding<T, D>(p, share);

    // The rows are cut into runs that fill the columns. A sequence's first row in a run serves its others.
    const int runRows = max(headsPerSplitBlock / groupOf(p), 1);
    const bool isServed = rows.sequence == sequence && laneIndex() / runRows == row / runRows;
    const unsigned served = __ballot_sync(wholeWarp, isServed);
    if (__ffs(static_cast<int>(served)) - 1 != row) return;
    const int last = __reduce_max_sync(wholeWarp, isServed ? rows.position : 0);
    const KeyRange<D> range{p, share.split, p.splits, __reduce_min_sync(wholeWarp, isServed ? rows.position : last),
                            last};
    if (share.split >= range.splits) return;
    const auto rowOf = [&](int column) { return row + column / share.heads; };
    const auto isLive = [&](int column) { return (served >> rowOf(column) & 1) != 0; };

    // All that does not need the new rows is done while the previous kernel makes them (PDL).
    int first = range.begin + warpIndex() * splitTileKeys;
    std::int32_t page = pageOf(p, sequence, min(first, last));
    const bool isFresh = rows.page == page && (rows.position ^ first) % pageTokens < splitTileKeys;
    const bool loadsEarly = first < range.end && !__any_sync(wholeWarp, isFresh);
    CachedTile<T, D> tile;
    if (loadsEarly) tile.load(p, page, share.kvHead, first, last);
    prefetchTiles<T, D>(p, sequence, share.kvHead, first + blockKeys, range.end);
    Recipe queryRecipes[turns];
    Recipe keyRecipes[turns];
#pragma unroll
    for (int turn = 0; turn < turns; ++turn) {
        const int index = turn * warps<D> + warpIndex();
        const int position = ofLane(rows.position, rowOf(index));
        queryRecipes[turn] = {p, p.queryNorm, position, isLive(index) && p.isLong(rowOf(index)),
                              p.rotation.queryFactor(position)};
        keyRecipes[turn] = {p, p.keyNorm, ofLane(rows.position, index), index < p.rows && p.isLong(index), 1};
    }
    const Sinks<T> sinks{p, share.split, [&](int column) { return share.firstHead + column % share.heads; }};
    int positions[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        const int position = ofLane(rows.position, rowOf(2 * fragmentPair() + i));
        positions[i] = isLive(2 * fragmentPair() + i) ? position : -1;
    }
    pdlWait();

#pragma unroll
    for (int turn = 0; turn < turns; ++turn) {
        const int index = turn * warps<D> + warpIndex();  // Of a column, and of a row.
        const auto load = [&](int from, int head) {
            return Recipe::load(p, static_cast<const T*>(p.qkv) + (from * (p.heads + 2 * p.kvHeads) + head) * D);
        };
        const int head = share.firstHead + index % share.heads;
        const std::int32_t newPage = ofLane(rows.page, index);
        const int token = ofLane(rows.position, index) % pageTokens;
        const auto query = load(isLive(index) ? rowOf(index) : row, head);
        const auto key = load(p.hasPage(newPage) ? index : row, p.heads + share.kvHead);
        const auto value = load(p.hasPage(newPage) ? index : row, p.heads + p.kvHeads + share.kvHead);
        if (p.hasPage(newPage)) {
            Recipe::storeInCache(p, newPage, keyPart, share.kvHead, token, keyRecipes[turn].prepared(key, p.keyNorm));
            Recipe::storeInCache(p, newPage, valuePart, share.kvHead, token, Recipe::normalized(value, p.valueNorm));
        }
        Recipe::store(p, shared.queries[index], queryRecipes[turn].prepared(query, p.queryNorm));
        if (laneIndex() == 0) shared.heads[index] = isLive(index) ? rowOf(index) * p.heads + head : -1;
    }
    __syncthreads();

    WarpKeys<T, D> warp{sinks};
    for (bool isLoaded = loadsEarly; first < range.end; first += blockKeys, isLoaded = false) {
        if (!isLoaded) tile.load(p, page, share.kvHead, first, last);
        page = pageOf(p, sequence, min(first + blockKeys, last));
        const auto sees = [&](int half, int column) {
            return static_cast<unsigned>(positions[column] - (first + half * 8 + fragmentRow())) < p.window;
        };
        warp.attend(p, shared.queries[fragmentRow()], tile.heads[keyPart], tile.heads[valuePart], sees);
    }
    if (warpIndex() == warps<D> - 1) {
        __threadfence();
        pdlTrigger();
    }
    warp.finish(p, shared.results, headsPerSplitBlock, share.split, range.splits,
                [&](int column) { return shared.heads[column]; });
}

}  // namespace
}  // namespace decode

void launchSplitSpans(const CudaQueue& queue, const AttentionProblem& p) {
    using namespace decode;
    withTensorCoreHead(p, [&]<class T, int D>() {
        const auto kernel = suitsLeanForm(p) ? splitSpansKernel<T, D, hasLeanForm<D>> : splitSpansKernel<T, D, false>;
        launchKernel(queue, kernel, splitShape<D>(p), p);
    });
}

}  // namespace keel::kernels
