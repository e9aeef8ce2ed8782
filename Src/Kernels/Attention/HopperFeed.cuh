#pragma once

#include "Kernels/Attention/AttentionCuda.cuh"
#include "Kernels/Attention/Fp8Cache.cuh"
#include "Kernels/Cuda/RowMap.cuh"

// The producer side of HopperPrefill.cu, which schedules the work and loads it into shared memory by TMA.
namespace keel::kernels::hopper {

inline constexpr int subtileRows = 64;
inline constexpr int warpRows = subtileRows / warpgroupWarps;

template <int D, bool Fp8>
struct Tiling {
    /// Small heads spend as long on exponents as on products, and need a third consumer to hide them.
    static constexpr int consumers = D == 64 && !Fp8 ? 3 : 2;
    /// No consumer has the registers for the results of wide heads. So both score the same queries, and each sums half.
    static constexpr int slices = D == wideHeadSize ? 2 : 1;
    static constexpr int subtiles = consumers / slices;
    /// An FP8 cache takes a last warpgroup, which widens its tiles.
    static constexpr int threads = (1 + consumers + Fp8) * warpgroupThreads;
    static constexpr int feedRegisters = consumers + Fp8 == 3 ? 32 : 40;
    static constexpr int widenerRegisters = 64;
    static constexpr int consumerRegisters = Fp8 ? 208 : consumers == 3 ? 160 : 232;
    /// A job is held until the next has begun, so with fewer the loads for a short one would start late.
    static constexpr int jobSlots = 4;
    /// Large heads leave room for only one page in a tile, and for only one job's queries.
    static constexpr int tilePages = D >= 256 ? 1 : 2;
    static constexpr int querySlots = D >= 256 ? 1 : 2;
    static constexpr int tileKeys = tilePages * pageTokens;
    static constexpr int tileSlots = D == 64 ? 4 : D == wideHeadSize ? 1 : 2;
};

/// Up to 64 consecutive queries of one head: a consumer's part of a job.
struct Subtile {
    int firstRow;
    int head;
    int positions[subtileRows];  ///< -1 for padding, and past the sequence's end.
};

/// Subtiles that attend to the same keys.
template <int Subtiles>
struct Job {
    int sequence;
    int kvHead;
    KeySpan keys;  ///< All that its queries see, from the start of a page. An end of zero says that no job is left.
    Subtile subtiles[Subtiles];
};

template <class T, int D, bool Fp8>
struct Shared {
    static constexpr int consumers = Tiling<D, Fp8>::consumers;
    static constexpr int subtiles = Tiling<D, Fp8>::subtiles;
    static constexpr int panels = ceilDiv(D, panelWidth);  ///< No product reads what follows a head of 96.

    Panel<T, subtileRows> queries[Tiling<D, Fp8>::querySlots][subtiles][panels];
    Panel<T, Tiling<D, Fp8>::tileKeys> tiles[2][Tiling<D, Fp8>::tileSlots][panels];  ///< By CachePart.
    /// Results are staged here so that the stores to y are coalesced. The extra 16 bytes avoid bank conflicts.
    T leaving[consumers * warpgroupWarps][warpRows][panelWidth + 8];
    Job<subtiles> jobs[Tiling<D, Fp8>::jobSlots];
    Ring<Tiling<D, Fp8>::jobSlots> jobRing;
    Ring<Tiling<D, Fp8>::querySlots> queryRings[subtiles];
    Ring<Tiling<D, Fp8>::tileSlots> tileRings[2];
    /// An FP8 tile first holds each page's codes and scales, of which this many tokens are live.
    Barrier codesArrived[2][Tiling<D, Fp8>::tileSlots];
    int liveTokens[2][Tiling<D, Fp8>::tileSlots][Tiling<D, Fp8>::tilePages];

    __device__ void initialise() {
        jobRing.initialise(warpLanes, (consumers + Fp8) * warpgroupThreads + 2);  // The two tile loaders read jobs too.
        for (auto& ring : queryRings) ring.initialise(1, Tiling<D, Fp8>::slices * warpgroupWarps);
        for (auto& ring : tileRings) ring.initialise(Fp8 ? warpgroupThreads : 1, consumers * warpgroupWarps);
        for (int i = 0; Fp8 && i < 2 * Tiling<D, Fp8>::tileSlots; ++i) codesArrived[i % 2][i / 2].initialise(1);
    }

    __device__ const auto& awaitJob(unsigned item) {
        jobRing.await(item);
        return jobs[jobRing.slotOf(item)];
    }
};

struct TensorMaps {
    CUtensorMap queries;  ///< [row][head][element]
    /// [start][token][element], where token t from start s is row s + t of the cache. A box that begins at token 64 - n
    /// therefore reads n rows and fills up with zeros, which keeps out whatever a page holds past its last token.
    CUtensorMap cache;
    RowMap qkv;  ///< If there is no cache.
};

/// A static tile scheduler for one block's jobs. A long span's subtiles are ordered by row and then by head, and each
/// run of `Subtiles` of them is a job. Spans go from light jobs to heavy and back in turn, and the blocks take jobs
/// from left to right and back in turn, which gives all blocks nearly the same work with no counter to share.
template <int Subtiles>
class Schedule {
public:
    /// The last span goes from heavy to light. All of these are for a whole warp to call.
    __device__ explicit Schedule(const AttentionProblem& p) {
        int spans = 0;
#pragma unroll 4
        for (int sequence = laneIndex(); sequence < p.sequences; sequence += warpLanes)
            spans += isLongSpan(p, sequence);
        heavyFirst_ = __reduce_add_sync(wholeWarp, spans) % 2 == 0;
    }

    /// Returns false after the last job.
    __device__ bool advance(const AttentionProblem& p) {
        index_ += forwards_ ? 2 * (gridDim.x - blockIdx.x) - 1 : 2 * blockIdx.x + 1;
        forwards_ = !forwards_;
        while (index_ >= jobs_) {
            sequence_ = nextLongSpan(p, sequence_ + 1);
            if (sequence_ == p.sequences) return false;
            heavyFirst_ = !heavyFirst_;
            index_ -= jobs_;
            begin_ = p.offsetOf(sequence_);
            end_ = p.offsetOf(sequence_ + 1);
            jobs_ = ceilDiv(ceilDiv(end_ - begin_, subtileRows) * (p.heads / p.kvHeads), Subtiles) * p.kvHeads;
        }
        return true;
    }

    /// A whole warp writes the job out, and gets its keys.
    __device__ KeySpan describe(const AttentionProblem& p, Job<Subtiles>& job) const {
        const int rank = heavyFirst_ ? jobs_ - 1 - index_ : index_;
        const int group = p.heads / p.kvHeads;
        const int kvHead = rank % p.kvHeads;
        // The lightest job is the one that may be short of subtiles, so that its idle consumers cost the least.
        const int spare = jobs_ / p.kvHeads * Subtiles - ceilDiv(end_ - begin_, subtileRows) * group;
        unsigned first = UINT32_MAX;  // As is padding, without its sign.
        int last = -1;
#pragma unroll
        for (int s = 0; s < Subtiles; ++s) {
            const int subtile = rank / p.kvHeads * Subtiles + s - spare;
            const int firstRow = subtile < 0 ? end_ : begin_ + subtile / group * subtileRows;
#pragma unroll
            for (int half = 0; half < subtileRows / warpLanes; ++half) {
                const int row = half * warpLanes + laneIndex();
                int position = -1;
                if (firstRow + row < end_)
                    position = hasCache(p) ? p.positions[firstRow + row] : firstRow + row - begin_;
                if (!p.isLive(position)) position = -1;
                job.subtiles[s].positions[row] = position;
                first = min(first, static_cast<unsigned>(position));
                last = max(last, position);
            }
            if (laneIndex() != 0) continue;
            job.subtiles[s].firstRow = firstRow;
            job.subtiles[s].head = kvHead * group + max(subtile, 0) % group;
        }
        if (laneIndex() == 0) {
            job.sequence = sequence_;
            job.kvHead = kvHead;
        }
        return {windowStartOfWarp(p, static_cast<int>(first)) / pageTokens * pageTokens,
                __reduce_max_sync(wholeWarp, last) + 1};
    }

private:
    int index_ = -1 - static_cast<int>(blockIdx.x);  ///< Among the sequence's jobs.
    bool forwards_ = false;
    bool heavyFirst_;
    int sequence_ = -1;
    int jobs_ = 0;
    int begin_ = 0;
    int end_ = 0;
};

/// A warp that posts the block's jobs, each with its queries.
template <class T, int D, bool Fp8>
__device__ void postJobs(const AttentionProblem& p, const TensorMaps& maps, Shared<T, D, Fp8>& shared) {
    Schedule<Tiling<D, Fp8>::subtiles> schedule{p};
    for (unsigned item = 0;; ++item) {
        Barrier& posted = shared.jobRing.claim(item);
        auto& job = shared.jobs[shared.jobRing.slotOf(item)];
        KeySpan keys;
        while (keys.end == 0 && schedule.advance(p)) keys = schedule.describe(p, job);
        if (item == 0) pdlWaitAndTrigger();

        if (laneIndex() == 0) job.keys = keys;
        posted.arrive();
        if (keys.end == 0) return;
        for (int s = 0; laneIndex() == 0 && s < shared.subtiles; ++s) {
            Barrier& loaded = shared.queryRings[s].claim(item);
            auto& queries = shared.queries[shared.queryRings[s].slotOf(item)][s];
            loaded.arriveExpecting(sizeof queries);
            for (int panel = 0; panel < shared.panels; ++panel) {
                copyBox(&queries[panel], maps.queries,
                        {panel * panelWidth, job.subtiles[s].head, job.subtiles[s].firstRow}, loaded);
            }
        }
        __syncwarp();  // The other lanes must not start the next wait ahead of the copies.
    }
}

/// streamInBulk for what other blocks will read too, which should stay in L2.
__device__ inline void copyInBulk(void* to, const void* from, int bytes, Barrier& arrival) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                     sharedAddress(to)),
                 "l"(from), "r"(bytes), "r"(sharedAddress(&arrival))
                 : "memory");
}

/// Starts a copy of an FP8 tile's pages, each with its scales, to the start of the tile.
template <class T, int D>
__device__ void loadCodes(const AttentionProblem& p, Shared<T, D, true>& shared, int part, unsigned item,
                          const std::int32_t* pages, int kvHead, KeySpan keys) {
    constexpr int tilePages = Tiling<D, true>::tilePages;
    constexpr int pageBytes = pageTokens * (D + 1);
    std::int32_t found[tilePages];
#pragma unroll
    for (int i = 0; i < tilePages; ++i) {
        const int key = keys.begin + i * pageTokens;
        found[i] = key < keys.end ? pages[key / pageTokens] : -1;
    }
    shared.tileRings[part].claim(item);
    const unsigned slot = shared.tileRings[part].slotOf(item);
    Barrier& arrived = shared.codesArrived[part][slot];
    int bytes = 0;
#pragma unroll
    for (int i = 0; i < tilePages; ++i) {
        shared.liveTokens[part][slot][i] = p.hasPage(found[i]) ? keys.end - keys.begin - i * pageTokens : 0;
        bytes += p.hasPage(found[i]) ? pageBytes : 0;
    }
    arrived.arriveExpecting(bytes);
#pragma unroll
    for (int i = 0; i < tilePages; ++i) {
        if (!p.hasPage(found[i])) continue;
        const auto* const from = static_cast<const std::uint8_t*>(p.cache) + p.cacheIndex(found[i], part, kvHead, 0);
        auto* const to = reinterpret_cast<std::uint8_t*>(shared.tiles[part][slot]) + i * pageBytes;
        copyInBulk(to, from, pageTokens * D, arrived);
        copyInBulk(to + pageTokens * D, from + p.codesToScale(part, kvHead, 0), pageTokens, arrived);
    }
}

/// Starts a copy of a tile's pages into its panels.
template <class T, int D>
__device__ void loadPanels(const AttentionProblem& p, const TensorMaps& maps, Shared<T, D, false>& shared, int part,
                           unsigned item, const std::int32_t* pages, int kvHead, KeySpan keys) {
    constexpr int tilePages = Tiling<D, false>::tilePages;
    int3 corners[tilePages];
#pragma unroll
    for (int i = 0; i < tilePages; ++i) {
        const int key = keys.begin + i * pageTokens;
        const int page = pages[min(key, keys.end - 1) / pageTokens];
        // A missing page is read from its end, which gives only zeros.
        const int row = p.hasPage(page) ? ((page * 2 + part) * p.kvHeads + kvHead) * pageTokens : pageTokens;
        const int tail = p.hasPage(page) ? min(max(key + pageTokens - keys.end, 0), pageTokens) : pageTokens;
        // No start lies before the cache, so its very first keys come whole. The mask removes their tail.
        const int unused = min(tail, row);
        corners[i] = {0, unused, row - unused};
    }
    Barrier& loaded = shared.tileRings[part].claim(item);
    auto& tile = shared.tiles[part][shared.tileRings[part].slotOf(item)];
    loaded.arriveExpecting(sizeof tile);
#pragma unroll
    for (int i = 0; i < tilePages; ++i) {
        for (auto& panel : tile) {
            copyBox(panel.rows[i * pageTokens], maps.cache, corners[i], loaded);
            corners[i].x += panelWidth;
        }
    }
}

/// The same with no cache, from the rows of a sequence that starts at `firstRow`.
template <class T, int D>
__device__ void loadRows(const AttentionProblem& p, const TensorMaps& maps, Shared<T, D, false>& shared, int part,
                         unsigned item, int firstRow, int kvHead, KeySpan keys) {
    Barrier& loaded = shared.tileRings[part].claim(item);
    auto& tile = shared.tiles[part][shared.tileRings[part].slotOf(item)];
    loaded.arriveExpecting(sizeof tile);
#pragma unroll
    for (int row = 0; row < Tiling<D, false>::tileKeys; row += rowsInBox) {
#pragma unroll
        for (int e = 0; e < D; e += panelWidth) {
            copyRows(tile[e / panelWidth].rows[row], maps.qkv, (p.heads + part * p.kvHeads + kvHead) * D + e,
                     firstRow + keys.begin + row, keys.end - keys.begin - row, loaded);
        }
    }
}

/// A thread that loads every job's keys, or its values.
template <class T, int D, bool Fp8>
__device__ void loadTiles(const AttentionProblem& p, const TensorMaps& maps, Shared<T, D, Fp8>& shared, int part) {
    for (unsigned jobItem = 0, item = 0;; ++jobItem) {
        const auto& job = shared.awaitJob(jobItem);
        const auto [begin, end] = job.keys;
        if (end == 0) return;
        const int kvHead = job.kvHead;
        const int sequence = job.sequence;
        shared.jobRing.release(jobItem);

        const std::int32_t* const pages =
            Fp8 || hasCache(p) ? p.pageTable + std::int64_t{sequence} * p.pagesPerSequence : nullptr;
        for (int firstKey = begin; firstKey < end; firstKey += Tiling<D, Fp8>::tileKeys, ++item) {
            if constexpr (Fp8) {
                loadCodes(p, shared, part, item, pages, kvHead, {firstKey, end});
            } else if (hasCache(p)) {
                loadPanels(p, maps, shared, part, item, pages, kvHead, {firstKey, end});
            } else {
                loadRows(p, maps, shared, part, item, p.offsetOf(sequence), kvHead, {firstKey, end});
            }
        }
    }
}

/// A warpgroup widens a tile of codes in place. A thread takes up to 128 of one token's, 16 at a time, in an order that
/// avoids bank conflicts.
template <class T, int D>
__device__ void widenTile(Shared<T, D, true>& shared, int part, unsigned item) {
    using Sizes = Tiling<D, true>;
    constexpr int packs = Sizes::tileKeys * D / 16 / warpgroupThreads;
    const unsigned slot = item % Sizes::tileSlots;
    const unsigned key = threadIdx.x % Sizes::tileKeys;
    const unsigned token = key % pageTokens;
    const unsigned firstPack = threadIdx.x % warpgroupThreads / Sizes::tileKeys * packs + key % packs;
    auto& tile = shared.tiles[part][slot];
    const auto* const page = reinterpret_cast<const std::uint8_t*>(tile) + key / pageTokens * pageTokens * (D + 1);

    shared.codesArrived[part][slot].awaitPhase(item / Sizes::tileSlots % 2);
    const bool live = static_cast<int>(token) < shared.liveTokens[part][slot][key / pageTokens];
    const std::uint32_t multiplier = fp8Multiplier<T>(page[pageTokens * D + token], live);
    uint4 codes[packs];
#pragma unroll
    for (int i = 0; i < packs; ++i) codes[i] = reinterpret_cast<const uint4*>(page + token * D)[firstPack ^ i];
    asm volatile("bar.sync %0, %1;" ::"n"(1 + Sizes::consumers), "n"(warpgroupThreads) : "memory");
#pragma unroll
    for (int i = 0; i < packs; ++i) {
        const unsigned pack = firstPack ^ i;
        auto* const row = reinterpret_cast<uint4*>(tile[pack / 4].rows[key]);
        const unsigned swizzled = pack % 4 * 2 ^ key % 8;
        row[swizzled] = widenPack<T>({codes[i].x, codes[i].y}, multiplier);
        row[swizzled ^ 1] = widenPack<T>({codes[i].z, codes[i].w}, multiplier);
    }
    fenceAsyncProxy();
    shared.tileRings[part].arrivalOf(item).arrive();
}

/// Goes in the order in which the consumers make room: a tile's keys, and then the last tile's values.
template <class T, int D>
__device__ void widenTiles(Shared<T, D, true>& shared) {
    unsigned item = 0;
    for (unsigned jobItem = 0;; ++jobItem) {
        const auto [begin, end] = shared.awaitJob(jobItem).keys;
        if (end == 0) break;
        shared.jobRing.release(jobItem);
        for (int firstKey = begin; firstKey < end; firstKey += Tiling<D, true>::tileKeys, ++item) {
            widenTile(shared, keyPart, item);
            if (item > 0) widenTile(shared, valuePart, item - 1);
        }
    }
    if (item > 0) widenTile(shared, valuePart, item - 1);
}

}  // namespace keel::kernels::hopper
