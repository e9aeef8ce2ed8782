#pragma once

#include <array>
#include <utility>

#include "Kernels/Convolution/Feed.cuh"

// Convolution on the tensor cores, as an implicit GEMM: a matrix product whose left-hand rows are the windows, gathered
// on their way into a ring of stages in shared memory. Every thread both loads and multiplies.
//
// `Cores` has what differs between Hopper and the other cards: how a stage is multiplied, and split-K.
namespace keel::kernels::implicit {

/// Each thread's sums, where other code can index them. It takes the place of the ring once that is done with.
template <Tiling Tile>
using Parked = float4[Tile.features / 8][Tile.threads()];

template <class Cores, class T, int Index>
__global__ __launch_bounds__(tilings[Index].threads(), tilings[Index].residents) void implicitGemmKernel(
    const __grid_constant__ ConvolutionProblem p, int clusterBlocks) {
    constexpr Tiling tile = tilings[Index];
    constexpr int ahead = tile.stages - 1;
    constexpr bool maySplit = Cores::isHopper && tile.mostSplits > 1;
    extern __shared__ __align__(1024) uint4 memory[];
    auto* const stages = reinterpret_cast<Stage<T, tile>*>(memory);
    auto& parked = *reinterpret_cast<Parked<tile>*>(memory);
    static_assert(sizeof parked <= tile.stages * sizeof *stages);

    // Of a split tile, each block finishes the places of some of the warps.
    const int splits = maySplit ? clusterBlocks : 1;
    const Job<tile> job{p, static_cast<unsigned>(splits)};
    const bool isOwner = warpIndex() % splits == job.split;
    const Feed<T, tile> feed{p, job};
    const int firstFeature = job.group * p.groupFeatures;
    Sums<T, tile.features> sums{p,
                                {job.place + warpIndex() * 16, p.window.places()},
                                {firstFeature + job.feature, isOwner ? firstFeature + p.groupFeatures : 0}};

    // With PDL, the first filters load before the previous kernel has ended.
#pragma unroll 1
    for (int step = 0; step < min(ahead, job.steps); ++step) feed.loadFilters(stages[step], step);
    sums.startWithBias();
    pdlWaitAndTrigger();
#pragma unroll 1
    for (int step = 0; step < ahead; ++step) {
        if (step < job.steps) feed.loadWindows(stages[step], step);
        closeCopyGroup();
    }
    sums.addResidual();

    __builtin_assume(job.steps > 0);
#pragma unroll 1
    for (int step = 0, slot = 0, freeSlot = ahead; step < job.steps; ++step) {
        awaitCopyGroups<ahead - 1>(ahead - 1);
        Cores::publishCopies();
        __syncthreads();  // This step's stage is full, and nobody still reads the last one's.
        Cores::multiply(sums.values, stages[slot], [&] {
            if (step + ahead < job.steps) {
                feed.loadFilters(stages[freeSlot], step + ahead);
                feed.loadWindows(stages[freeSlot], step + ahead);
            }
            closeCopyGroup();
        });
        freeSlot = slot;
        slot = slot == ahead ? 0 : slot + 1;
    }

    __syncthreads();  // The ring makes way for parked sums.
    if constexpr (maySplit) {
        if (splits > 1) Cores::template addSplits<T, tile>(sums, parked, job.split, splits, isOwner);
    }
    sums.activateAll(parked);
    sums.store();
}

template <class Cores, class T, int... Indices>
void launchAmong(const CudaQueue& queue, const ConvolutionProblem& p, const Choice& choice,
                 std::integer_sequence<int, Indices...>) {
    const std::array choices{implicitGemmKernel<Cores, T, Indices>...};
    const Tiling& tiling = tilings[choice.tiling];
    launchKernel(queue, choices.at(choice.tiling),
                 {.blocks = countBlocks(p, choice),
                  .threads = tiling.threads(),
                  .sharedBytes = tiling.stages * (tiling.places + tiling.features) * stepDepth * sizeof(T),
                  .sharesMultiprocessor = !tiling.gathers,  // A gather needs the room for L1.
                  .clusterBlocks = choice.splits},
                 p, choice.splits);
}

template <class Cores>
void launchOn(const CudaQueue& queue, const ConvolutionProblem& p, const Choice& choice) {
    constexpr std::make_integer_sequence<int, tilingCount> indices;
    withNarrowElement(p.type, [&]<class T>() { launchAmong<Cores, T>(queue, p, choice, indices); });
}

}  // namespace keel::kernels::implicit
