// Flash attention for Hopper: TMA loads, and warpgroups multiply with wgmma.
//
// The kernel is persistent, with one block on each multiprocessor, and warp-specialized. A producer warp feeds the
// block, running ahead from one sequence into the next. It cuts a tile of queries into subtiles of 64 and deals them
// out in turn to the consumers, which are warpgroups. So a long sequence's keys are loaded once for all of them, and
// short sequences are worked on side by side.

#include "Kernels/Bidirectional/WarpQueries.cuh"
#include "Kernels/Cuda/RowMap.cuh"
#include "Kernels/Cuda/WarpgroupProduct.cuh"

namespace keel::kernels::bidirectional {
namespace {

template <int HeadSize>
struct Tiling {
    static constexpr int headSize = HeadSize;
    /// Small heads go in pairs, which fill a panel. The kernel's problem counts a pair as one head.
    static constexpr int heads = HeadSize == 32 ? 2 : 1;
    /// Heads of 80 and 96 bring some of their neighbours' columns along, which no product reads.
    static constexpr int width = roundUp(heads * HeadSize, panelWidth);
    static constexpr int consumers = width == panelWidth ? 4 : 3;
    static constexpr int threads = (1 + consumers) * warpgroupThreads;
    static constexpr int feedRegisters = 32;
    static constexpr int consumerRegisters = consumers == 4 ? 112 : 160;
    static constexpr int subtileSlots = 2 * consumers;
    static constexpr int stepSlots = 512 / width;
};

template <class T, class Tiling>
class WarpgroupProducts {
public:
    static constexpr int heads = Tiling::heads;
    static constexpr int headSize = Tiling::headSize;
    using Operand = Tile<T, Tiling::width>;

    __device__ void takeQueries(Operand& queries) { queries_ = &queries; }

    template <int Keys>
    __device__ void score(float (&scores)[tileRows / 2], Operand& keys, int head) const {
        const SharedMatrix left = matrixOf(*queries_);
        const SharedMatrix right = matrixOf(keys);
        const int first = head * headSize;
        startProducts(scores, [&] {
            multiplyTransposed<T, false>(scores, left.at(0, first), right.at(0, first));
#pragma unroll
            for (int e = first + 16; e < first + headSize; e += 16) {
                multiplyTransposed<T, true>(scores, left.at(0, e), right.at(0, e));
            }
        });
        awaitProducts<0>(scores);
    }

    template <int Keys>
    __device__ static void sumValues(float (&sums)[headSize / 2], const uint4 (&weights)[tileRows / 16],
                                     Operand& values, int head) {
        const SharedMatrix right = matrixOf(values);
        startProducts(sums, [&] {
#pragma unroll
            for (int key = 0; key < Keys; key += 16)
                multiplyAdd<T>(sums, weights[key / 16], right.at(key, head * headSize));
        });
        awaitProducts<0>(sums);
    }

private:
    __device__ static SharedMatrix matrixOf(Operand& tile) {
        return SharedMatrix{reinterpret_cast<Panel<T, tileRows>*>(&tile)};
    }

    Operand* queries_ = nullptr;
};

template <class T, class Tiling>
struct Shared {
    using Operand = Tile<T, Tiling::width>;

    Operand subtiles[Tiling::subtileSlots];  ///< Queries, and then their results on the way out.
    Operand keys[Tiling::stepSlots];
    Operand values[Tiling::stepSlots];
    Step steps[Tiling::stepSlots];
    Ring<Tiling::subtileSlots> subtileRing;
    Ring<Tiling::stepSlots> stepRing;  ///< Every consumer passes every step, whether or not it has a subtile there.
};

template <class T, class Tiling>
__device__ void feed(const Problem& p, const RowMap& map, int subtilesPerTile, Shared<T, Tiling>& shared) {
    const int head = headOfBlock(p);
    const auto copy = [&](auto& tile, Problem::Part part, int firstRow, int rowsLeft, Barrier& arrived) {
#pragma unroll
        for (int e = 0; e < Tiling::width; e += panelWidth) {
            copyRows(tile.at(0, 0, e), map, (part * p.heads + head) * p.headSize + e, firstRow, rowsLeft, arrived);
        }
    };
    prefetchMap(map.upTo(rowsInBox));
    Share share{p, subtilesPerTile * tileRows};
    if (share.firstKey() < rowsInBox) prefetchMap(map.upTo(share.firstKey() + share.keys()));
    pdlWaitAndTrigger();

    unsigned step = 0;
    for (unsigned subtile = 0; !share.isDone(); share.advance()) {
#pragma unroll 1
        for (int done = 0; done < share.queries(); done += tileRows, ++subtile) {
            Barrier& arrived = shared.subtileRing.claim(subtile);
            auto& tile = shared.subtiles[shared.subtileRing.slotOf(subtile)];
            if (isElected()) {
                arrived.arriveExpecting(sizeof tile);
                copy(tile, Problem::Query, share.firstQuery() + done, share.queries() - done, arrived);
            }
            __syncwarp();
        }
#pragma unroll 1
        for (int left = share.keys(); left > 0; left -= tileRows, ++step) {
            Barrier& arrived = shared.stepRing.claim(step);
            const unsigned slot = shared.stepRing.slotOf(step);
            const int done = share.keys() - left;
            if (isElected()) {
                shared.steps[slot] = {share.firstQuery(), share.queries(), done, left};
                arrived.arriveExpecting(2 * sizeof shared.keys[slot]);
                copy(shared.keys[slot], Problem::Key, share.firstKey() + done, left, arrived);
                copy(shared.values[slot], Problem::Value, share.firstKey() + done, left, arrived);
            }
            __syncwarp();
        }
    }
    Barrier& arrived = shared.stepRing.claim(step);
    if (isElected()) {
        shared.steps[shared.stepRing.slotOf(step)] = {};
        arrived.arrive();
    }
}

template <class T, class Tiling>
__device__ void consume(const Problem& p, Shared<T, Tiling>& shared, unsigned consumer) {
    const auto release = [](auto& ring, unsigned item) {
        __syncwarp();
        if (laneIndex() == 0) ring.release(item);
    };
    WarpQueries<T, WarpgroupProducts<T, Tiling>> queries{p};
    pdlWaitAndTrigger();

    unsigned subtile = consumer;   // This consumer's next.
    int subtilesAhead = consumer;  // Of it, from the present tile's start.
    for (unsigned item = 0;; ++item) {
        shared.stepRing.await(item);
        const unsigned slot = shared.stepRing.slotOf(item);
        // The lane that will release the step reads it for all, an order that compute-sanitizer can follow.
        const Step posted = laneIndex() == 0 ? shared.steps[slot] : Step{};
        const Step step{uniform(posted.firstQuery), uniform(posted.queries), uniform(posted.keysDone),
                        uniform(posted.keysLeft)};
        if (step.queries == 0) return;
        const int rows = step.queries - subtilesAhead * tileRows;
        auto& tile = shared.subtiles[shared.subtileRing.slotOf(subtile)];
        if (rows > 0) {
            if (step.isFirst()) {
                shared.subtileRing.await(subtile);
                queries.begin(tile);
            }
            queries.attend(shared.keys[slot], shared.values[slot], rows, step.keysLeft);
        }
        release(shared.stepRing, item);
        if (!step.isLast()) continue;
        if (rows > 0) {
            if (queries.hasAnyOf(rows)) queries.store(tile, step.firstQuery + subtilesAhead * tileRows, rows);
            fenceAsyncProxy();
            release(shared.subtileRing, subtile);
            subtile += Tiling::consumers;
            subtilesAhead += Tiling::consumers;
        }
        subtilesAhead -= ceilDiv<unsigned>(step.queries, tileRows);
    }
}

template <class T, class Tiling>
__global__ __launch_bounds__(Tiling::threads, 1) void onWarpgroupsKernel(const __grid_constant__ Problem p,
                                                                         const __grid_constant__ RowMap map,
                                                                         int subtilesPerTile) {
    extern __shared__ __align__(1024) uint4 memory[];
    auto& shared = reinterpret_cast<Shared<T, Tiling>&>(*memory);
    if (threadIdx.x == 0) {
        shared.subtileRing.initialise(1, warpgroupWarps);
        shared.stepRing.initialise(1, Tiling::consumers * warpgroupWarps);
    }
    __syncthreads();

    const int warp = uniformWarpIndex();
    if (warp < warpgroupWarps) {
        yieldRegisters<Tiling::feedRegisters>();
        warp == warpgroupWarps - 1 ? feed(p, map, subtilesPerTile, shared) : pdlWaitAndTrigger();
        zeroPadding<T, 8>(p);
    } else {
        claimRegisters<Tiling::consumerRegisters>();
        consume(p, shared, warp / warpgroupWarps - 1);
        zeroPadding<T, 8>(p);
    }
}

template <class Tiling>
bool launchTiled(const CudaQueue& queue, Problem p) {
    if (p.heads % Tiling::heads != 0) return false;
    p.kvHeads = p.heads /= Tiling::heads;
    p.headSize *= Tiling::heads;
    // A small batch takes smaller tiles, to reach more multiprocessors.
    const std::int64_t subtiles = ceilDiv(ceilDiv(p.rows, tileRows) * p.heads, queue.multiprocessors);
    if (Tiling::heads > 1 && subtiles == 1) return false;  // Pairs would then only make the wait longer.
    const auto subtilesPerTile = static_cast<int>(std::min<std::int64_t>(subtiles, Tiling::consumers));
    withNarrowElement(p.type, [&]<class T>() {
        launchKernel(queue, onWarpgroupsKernel<T, Tiling>,
                     {sharesFor(p, queue.multiprocessors) * p.heads, Tiling::threads, sizeof(Shared<T, Tiling>)}, p,
                     mapRows(p.qkv, p.rows, p.qkvWidth()), subtilesPerTile);
    });
    return true;
}

}  // namespace

bool launchOnWarpgroups(const CudaQueue& queue, const Problem& p) {
    if (!hasWarpgroups(queue)) return false;
    switch (p.headSize) {
        case 32: return launchTiled<Tiling<32>>(queue, p);
        case 64: return launchTiled<Tiling<64>>(queue, p);
        case 80: return launchTiled<Tiling<80>>(queue, p);
        case 96: return launchTiled<Tiling<96>>(queue, p);
        case 128: return launchTiled<Tiling<128>>(queue, p);
        default: return false;
    }
}

}  // namespace keel::kernels::bidirectional
