// The few-row kernel's special case for one row and weights of four bits. Such a layer is over in a few microseconds,
// so what counts is how soon it starts, and how fast it works off the weights that arrived while it waited.
//
// x never passes through shared memory. Each warp keeps its own columns in registers, as an Input, for all the tiles
// of a round, and an RMS norm's factor is applied to the finished sums. So no warp waits for another before it starts.

#include "Kernels/Linear/InputRuns.cuh"
#include "Kernels/Linear/LinearCuda.h"
#include "Kernels/Linear/RoundOutput.cuh"

namespace keel::kernels {
namespace {

constexpr int threads = ringWarps * warpLanes;

// x arrives behind whatever weights were requested before it, so a deeper ring or an earlier start costs more time than
// it saves.
constexpr int ringDepth = 2;
constexpr int earlyStages = 1;

template <class Format>
using Input =
    std::conditional_t<std::is_same_v<typename Format::Group, Int4Group>, InputDigits<Format>, InputRuns<Format>>;

/// Adds the lanes' terms for a tile's upper and lower rows to their warp's sums, or starts those.
__device__ void accumulate(float (&sums)[slabRows], float2 terms, bool starts) {
    const bool takesLower = fragmentPair() % 2 != 0;
    float sum = (takesLower ? terms.y : terms.x) + __shfl_xor_sync(wholeWarp, takesLower ? terms.x : terms.y, 1);
    sum += __shfl_xor_sync(wholeWarp, sum, 2);
    if (fragmentPair() >= 2) return;
    float& total = sums[fragmentRow() + fragmentPair() * 8];
    total = starts ? sum : total + sum;
}

/// It leaves half of the registers to its neighbours in time, unless it needs them.
template <class Format, bool Bulk>
__global__ __launch_bounds__(threads, Format::groupsPerPack > 1 || !Bulk ? 1 : 2) void oneRowKernel(
    const __grid_constant__ LinearProblem p, const __grid_constant__ WeightRows weight,
    const __grid_constant__ Tiling tiling, int tilesPerRound) {
    using T = typename Format::Element;
    extern __shared__ uint4 memory[];
    __shared__ float warpSquares[ringWarps];
    auto* const stages = reinterpret_cast<Stage<Format>*>(memory);
    auto* const partialSums = reinterpret_cast<PartialSums*>(stages + ringDepth);
    const int inputs = static_cast<int>(p.inputs);

    WeightRing<Format, Bulk ? ringDepth : 0> ring{stages, ringDepth, weight, tiling, tilesPerRound};
    uint4 gain = p.hasNorm ? loadSlabShare(p.normGain, warpIndex(), inputs) : uint4{};
    ring.fill(0, earlyStages);
    pdlWaitAndTrigger();
    uint4 x = loadSlabShare(p.x, warpIndex(), inputs);
    ring.fill(earlyStages, ringDepth);

    for (int firstTile = blockIdx.x; firstTile < tiling.tiles; firstTile += tilesPerRound * gridDim.x) {
        const RoundOutput<Format> output{p, tiling, firstTile, tilesPerRound};
        const bool isLastRound = firstTile + tilesPerRound * gridDim.x >= tiling.tiles;
        float squares = 0;
#pragma unroll 1
        for (int first = 0; first < weight.slabs; first += ringWarps) {
            Floats<8> values = inOrderOfCodes<T>(x);
            if (p.hasNorm) {
                const Floats<8> gains = inOrderOfCodes<T>(gain);
#pragma unroll
                for (int i = 0; i < 8; ++i) {
                    squares += values[i] * values[i];
                    values[i] *= gains[i] + p.normGainOffset;
                }
            }
            const Input<Format> input{values};
            const int nextSlab = (first + ringWarps < weight.slabs ? first + ringWarps : 0) + warpIndex();
            const bool continues = first + ringWarps < weight.slabs || !isLastRound;
            x = continues ? loadSlabShare(p.x, nextSlab, inputs) : uint4{};
#pragma unroll 1
            for (int turn = 0, tile = firstTile; turn < tilesPerRound && tile < tiling.tiles;
                 ++turn, tile += gridDim.x) {
                float2 terms{};
                ring.next(first, [&](const HeldSlab<Format>& held, int) { terms = input.multiply(held); });
                accumulate(partialSums[turn][warpIndex()], terms, first == 0);
            }
            gain = continues && p.hasNorm ? loadSlabShare(p.normGain, nextSlab, inputs) : uint4{};
        }
        if (p.hasNorm) {
            squares = reduceLanes(squares, Sum{});
            if (laneIndex() == 0) warpSquares[warpIndex()] = squares;
        }
        __syncthreads();
        float inputScale = 1;
        if (p.hasNorm) {
            float sum = 0;
#pragma unroll
            for (const float share : warpSquares) sum += share;
            inputScale = rsqrtf(__fdividef(sum, static_cast<float>(inputs)) + p.normEpsilon);
        }
        output.finish(p, partialSums, inputScale);
        if (!isLastRound) __syncthreads();
    }
    awaitCopyGroups(0);
}

template <class Format>
void launchFormat(const CudaQueue& queue, const LinearProblem& p) {
    constexpr std::size_t ringBytes = ringDepth * sizeof(Stage<Format>);
    constexpr std::size_t staticBytes = 1024;
    const WeightRows weight{p};
    const Tiling tiling{p};
    const int tilesPerRound = std::min(countStages(queue, sizeof(PartialSums), staticBytes + ringBytes), roundSlots);
    // With over half of the shared memory, no multiprocessor is given two blocks.
    const std::size_t sharedBytes =
        std::max(ringBytes + tilesPerRound * sizeof(PartialSums), queue.sharedBytesLimit / 2);
    const bool bulk = queue.overlapsKernels && weight.allowsBulkCopies<Format>();
    launchKernel(queue, bulk ? oneRowKernel<Format, true> : oneRowKernel<Format, false>,
                 {.blocks = std::min(queue.multiprocessors, tiling.tiles),
                  .threads = threads,
                  .sharedBytes = sharedBytes,
                  .sharesMultiprocessor = true},
                 p, weight, tiling, tilesPerRound);
}

}  // namespace

bool tryOneRow(const CudaQueue& queue, const LinearProblem& p) {
    if (p.rows != 1 || !p.quantized().hasFourBits()) return false;
    if (p.hasNorm && (p.normKind != NormKind::Rms || p.normBias != nullptr)) return false;
    withQuantizedFormat(p, [&]<class Format>() {
        if constexpr (Format::runs == 4) launchFormat<Format>(queue, p);
    });
    return true;
}

}  // namespace keel::kernels
