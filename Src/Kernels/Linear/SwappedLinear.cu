// The warp-specialized GEMM for a batch of rows on Hopper, where reading the weights takes much of the time.
//
// Its operands are swapped: it computes y^T = weight * x^T. The weights are then wgmma's 64 rows, which may come from
// registers and so be dequantized on the way, and the rows of x are its columns, of which there may be few. One
// producer thread fills a ring buffer by TMA, and each consumer warpgroup takes 64 weight rows. A block has one tile,
// and where those would be too few, a thread block cluster splits the inputs (split-K).

#include <iterator>

#include "Kernels/Linear/LinearCuda.h"
#include "Kernels/Linear/SwappedEpilogue.cuh"

namespace keel::kernels {
namespace swapped {
namespace {

/// The most sums, with widened weights beside them, need the producer's registers. Those change hands only between
/// whole warpgroups.
template <class Operands, int Rows>
constexpr bool tradesRegisters = Operands::widens && Rows == mostRows;

template <class Operands, int Rows>
constexpr int blockThreads(int consumers = mostConsumers(Rows, Operands::widens)) {
    return consumers * warpgroupThreads + (tradesRegisters<Operands, Rows> ? warpgroupThreads : warpLanes);
}

template <class Operands, int Rows>
__global__ __launch_bounds__((blockThreads<Operands, Rows>()),
                             1) void swappedKernel(const __grid_constant__ LinearProblem p,
                                                   const __grid_constant__ TensorMaps maps,
                                                   const __grid_constant__ Cut cut) {
    extern __shared__ __align__(1024) uint4 memory[];
    // Passed between lanes, the address stays in a uniform register. Otherwise it is worked out again in each step.
    const Cursor start{static_cast<char*>(__cvta_shared_to_generic(uniform(sharedAddress(memory)))), cut};
    const int warp = uniformWarpIndex();
    const int feedWarp = cut.consumers * warpgroupWarps;
    if (threadIdx.x < cut.stages) {
        start.trailer().filled[threadIdx.x].initialise(1);
        start.trailer().drained[threadIdx.x].initialise(feedWarp);
    }
    if (threadIdx.x == warpLanes) prefetchMap(maps.weight);
    if (threadIdx.x == 2 * warpLanes) start.trailer().gathered.initialise(1);
    const Place tile{cut};
    __syncthreads();

    if (warp >= feedWarp) {
        if constexpr (tradesRegisters<Operands, Rows>) yieldRegisters<40>();
        if (warp == feedWarp && isElected()) feed<Operands, Rows>(cut, tile, maps, start);
        return;
    }
    if constexpr (tradesRegisters<Operands, Rows>) claimRegisters<232>();
    const Share share{p, cut, tile, warp};
    const Epilogue<Operands, Rows> epilogue{share, start};
    float sums[Rows / 2]{};
    Operands::multiply(sums, share, start);
    epilogue.finish(sums);
}

template <class Operands, int Rows>
Cut cutOf(const LinearProblem& p, const Tiling& tiling) {
    constexpr int rowBytes = Operands::panels * sizeof(std::uint16_t[panelWidth]);
    // A ring leaves room for the blocks of a norm. Four bits on few rows are bound by arithmetic, and filling a deeper
    // ring only holds up the kernel before. So does filling the ring of a block that has little to do.
    const int fullBytes = (p.quantized().hasFourBits() && Rows <= 64 ? 140 : 216) << 10;
    const int mostBytes = tiling.splits > 4 ? fullBytes * 3 / 4 : fullBytes;
    const int weightBytes = tiling.consumers * consumerRows * Operands::weightBytes;

    Cut cut{.tilesDown = static_cast<int>(ceilDiv(p.rows, Rows)),
            .tileOutputs = tiling.consumers * consumerRows / (p.gated ? 2 : 1),
            .consumers = tiling.consumers,
            .splits = tiling.splits,
            .steps = static_cast<int>(countSteps(p)),
            .stageBytes = Rows * rowBytes + weightBytes};
    cut.tileRows = static_cast<int>(ceilDiv(p.rows, cut.tilesDown));
    cut.copiedBytes = cut.tileRows * rowBytes + weightBytes;
    cut.stages = std::min(mostBytes / cut.stageBytes, mostStages);
    cut.ringBytes = std::max(cut.stages * cut.stageBytes, planEpilogue<Rows>(p, cut));
    return cut;
}

template <class Operands, int Rows>
void launchHeight(const CudaQueue& queue, const LinearProblem& p, const Tiling& tiling) {
    // TMA is told that everything has 16 bits.
    const auto inputWidth = static_cast<int>(Operands::roundsInput ? p.roundedInput().rowBytes() / 2 : p.inputs);
    const auto weightWidth =
        static_cast<int>(p.quantization == Quantization::None ? p.inputs : p.quantized().rowBytes() / 2);
    const int halves = p.gated ? 2 : 1;
    const Cut cut = cutOf<Operands, Rows>(p, tiling);
    const TensorMaps maps{
        mapPanels(p.x, inputWidth, {p.rows, inputWidth, cut.tileRows}, {1, inputWidth, 1}),
        mapPanels<2>(p.weight, weightWidth,
                     {{p.outputs, weightWidth, cut.tileOutputs}, {halves, p.outputs * weightWidth, halves}},
                     Operands::weightBytes / 2)};
    launchKernel(queue, swappedKernel<Operands, Rows>,
                 {.blocks = ceilDiv(p.outputs, cut.tileOutputs) * cut.tilesDown * cut.splits,
                  .threads = blockThreads<Operands, Rows>(cut.consumers),
                  .sharedBytes = cut.ringBytes + sizeof(Trailer),
                  .sharesMultiprocessor = true,
                  .clusterBlocks = cut.splits},
                 p, maps, cut);
}

template <class Operands, int Index = 0>
void launchOperands(const CudaQueue& queue, const LinearProblem& p, const Tiling& tiling) {
    constexpr int rows = tileHeights[Index];
    if constexpr (!Operands::roundsInput || rows >= leastRoundedHeight) {
        if (tiling.rows == rows) return launchHeight<Operands, rows>(queue, p, tiling);
    }
    if constexpr (Index + 1 < std::size(tileHeights)) launchOperands<Operands, Index + 1>(queue, p, tiling);
}

}  // namespace
}  // namespace swapped

void launchSwapped(const CudaQueue& queue, const LinearProblem& problem, const swapped::Tiling& tiling) {
    using namespace swapped;
    const LinearProblem p = withPreparedInput(queue, problem);
    withOperands(p, [&]<class Operands>() { launchOperands<Operands>(queue, p, tiling); });
}

}  // namespace keel::kernels
