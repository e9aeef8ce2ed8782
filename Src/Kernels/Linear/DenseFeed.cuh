#pragma once

#include "Kernels/Cuda/Cluster.cuh"
#include "Kernels/Cuda/TensorMap.cuh"
#include "Kernels/Linear/DenseTiling.h"

// The producer side of DenseLinear.cu, which loads x and the weights into shared memory by TMA.
namespace keel::kernels::dense {

static_assert(stepInputs == panelWidth);

template <class T, Tiling Tile>
struct Shared {
    struct Stage {
        Panel<T, Tile.rows> x;
        Panel<T, Tile.outputs> weight;
    };
    /// The sums of one warp, as another block sent them.
    using Part = float4[Tile.splits > 1 ? Tile.outputs / 8 : 1][warpLanes];

    Stage stages[Tile.stages];
    Part parts[warpgroupWarps - 1];
    ClusterRing<Tile.stages, Tile.sharers()> ring;
    Barrier gathered[warpgroupWarps];  ///< A warp's parts are in.
    Barrier turns[Tile.consumers()];   ///< A consumer may have the tensor cores.

    __device__ void initialise() {
        ring.initialise(warpgroupWarps);
        for (Barrier& barrier : gathered) barrier.initialise(1);
        for (Barrier& barrier : turns) barrier.initialise(warpgroupThreads);
    }
};

/// One of this block's tiles. Jobs go across first, so x is read from memory once while the weights stay in L2.
template <Tiling Tile>
struct Place {
    int row;
    int output;
    int input;

    __device__ Place(const Cut& cut, unsigned job)
        : row((job / cut.jobsAcross * Tile.sharers() + sharer()) * cut.tileRows),
          output(job % cut.jobsAcross * Tile.outputs),
          input(split() * cut.steps * stepInputs) {}

    __device__ static int sharer() { return blockIdx.x % Tile.sharers(); }
    __device__ static int split() { return blockIdx.x % Tile.splits; }
    /// The block's nth job, which may be past the last.
    __device__ static unsigned job(unsigned n) { return (n * gridDim.x + blockIdx.x) / Tile.clusterBlocks(); }
};

struct TensorMaps {
    CUtensorMap x;
    CUtensorMap weight;
};

/// The tensor cores give lane l of a quad the columns 8i + 2l and 8i + 2l + 1. This map shuffles each group of weight
/// rows so that those are the outputs 8l + 2i and 8l + 2i + 1: a lane's eight are then neighbours, and go straight
/// between registers and global memory.
inline CUtensorMap mapShuffledWeight(const LinearProblem& p, int boxRows) {
    const std::int64_t row = p.inputs;
    return mapPanels<4>(p.weight, static_cast<int>(row),
                        {{2, row, 2},
                         {4, 8 * row, 4},
                         {4, 2 * row, 4},
                         {p.outputs / denseGroup, denseGroup * row, boxRows / denseGroup}});
}

/// Starts a TMA copy of a box of that map, multicast to the same place in each of the sharers.
template <int Sharers>
__device__ void copyWeights(void* to, const CUtensorMap& from, int input, int output, Barrier& arrived) {
#define KEEL_COPY(modifier, mask)                                                                       \
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes" modifier \
                 " [%0], [%1, {%2, 0, 0, 0, %3}], [%4]" mask ";" ::"r"(sharedAddress(to)),              \
                 "l"(&from), "r"(input), "r"(output / denseGroup), "r"(sharedAddress(&arrived)),        \
                 "h"(std::uint16_t{(1 << Sharers) - 1})                                                 \
                 : "memory")
    if constexpr (Sharers > 1) {
        KEEL_COPY(".multicast::cluster", ", %5");
    } else {
        KEEL_COPY("", "");
    }
#undef KEEL_COPY
}

/// The producer thread, which fills the ring. With PDL, its first weights load before the previous kernel has ended.
template <class T, Tiling Tile>
__device__ void feed(const Cut& cut, const TensorMaps& maps, Shared<T, Tile>& shared) {
    auto& ring = shared.ring;
    const int share = Place<Tile>::sharer() * Tile.outputs / Tile.sharers();
    const auto loadWeights = [&](const Place<Tile>& tile, int step, unsigned item) {
        Barrier& arrival = ring.claim(item);
        arrival.arriveExpecting((cut.tileRows + Tile.outputs) * stepInputs * sizeof(T));
        copyWeights<Tile.sharers()>(shared.stages[ring.slotOf(item)].weight.rows[share], maps.weight,
                                    tile.input + step * stepInputs, tile.output + share, arrival);
    };

    prefetchMap(maps.x);
    const Place<Tile> first{cut, Place<Tile>::job(0)};
    const int early = min(Tile.stages, cut.steps);
#pragma unroll 1
    for (int step = 0; step < early; ++step) loadWeights(first, step, step);
    pdlWaitAndTrigger();

    unsigned item = 0;
    for (unsigned n = 0; Place<Tile>::job(n) < cut.jobs; ++n) {
        const Place<Tile> tile{cut, Place<Tile>::job(n)};
#pragma unroll 1
        for (int step = 0; step < cut.steps; ++step, ++item) {
            if (item >= early) loadWeights(tile, step, item);
            copyBox(&shared.stages[ring.slotOf(item)].x, maps.x, {tile.input + step * stepInputs, tile.row, 0},
                    ring.arrivalOf(item));
        }
    }
    ring.close(item);
}

}  // namespace keel::kernels::dense
