// With few rows a linear layer is like a GEMV, bound by memory bandwidth: it reads its weights once, with no pause.
//
// Each multiprocessor runs one block, which holds x in shared memory and takes 16 weight rows at a time. Its warps
// share out the slabs of those rows, and their sums are added up after a round of several tiles. A block's ring buffer
// takes over half of the shared memory, so no multiprocessor is given two. As each block ends, one of the next layer
// takes its place, and fills its ring while the stragglers finish (PDL).

#include "Kernels/Linear/GemvLinear.h"
#include "Kernels/Linear/LinearCuda.h"
#include "Kernels/Linear/RoundOutput.cuh"
#include "Kernels/Norm/NormalizeRow.cuh"

namespace keel::kernels {
namespace {

constexpr int threads = ringWarps * warpLanes;
constexpr int fullRingDepth = 4;

/// Where things lie in shared memory, in bytes. The rows of x come first.
struct Layout {
    int inputStride = 0;
    int gain = 0;
    int partialSums = 0;
    int ring = 0;
    int ringDepth = 0;
    int tilesPerRound = 0;
};

/// Each thread normalizes the packs that it copied, and the gain is staged likewise, so one barrier at the end will do.
template <class T>
__device__ void stageInput(const LinearProblem& p, char* to, int stride, const void* gain) {
    const int packs = static_cast<int>(p.inputs) / widePack<T>;
#pragma unroll 1
    for (int row = 0; row < static_cast<int>(p.rows); ++row) {
        const uint4* const x = static_cast<const uint4*>(p.x) + row * packs;
        auto* const staged = reinterpret_cast<uint4*>(to + row * stride);
#pragma unroll 1
        for (int first = threadIdx.x; first < stride / 16; first += 4 * threads) {
            uint4 loaded[4];
#pragma unroll
            for (int i = 0; i < 4; ++i) loaded[i] = first + i * threads < packs ? x[first + i * threads] : uint4{};
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                if (first + i * threads < stride / 16) staged[first + i * threads] = loaded[i];
            }
        }
        if (gain == nullptr) continue;
        T* const elements = reinterpret_cast<T*>(staged);
        normalizeRow<T, widePack<T>>({p.normKind, p.normEpsilon, p.normGainOffset, gain, p.normBias}, p.inputs,
                                     elements, elements);
    }
    __syncthreads();
}

/// It leaves half of the registers to its neighbours in time, unless it needs them for small groups.
template <class Format, bool Bulk>
__global__ __launch_bounds__(threads, Format::groupsPerPack > 1
                                          ? 1
                                          : 2) void fewRowKernel(const __grid_constant__ LinearProblem p,
                                                                 const __grid_constant__ WeightRows weight,
                                                                 const __grid_constant__ Tiling tiling, Layout layout) {
    using T = typename Format::Element;
    extern __shared__ uint4 memory[];
    char* const shared = reinterpret_cast<char*>(memory);
    auto* const partialSums = reinterpret_cast<PartialSums*>(shared + layout.partialSums);
    const int rows = static_cast<int>(p.rows);

    // Loads return in order, so the gain is requested ahead of the weights.
    const int gainPacks = (layout.partialSums - layout.gain) / 16;
#pragma unroll 1
    for (int pack = threadIdx.x; pack < gainPacks; pack += threads) {
        copyToShared(shared + layout.gain + pack * 16, static_cast<const uint4*>(p.normGain) + pack, true);
    }
    closeCopyGroup();
    WeightRing<Format, Bulk ? fullRingDepth : 0> ring{reinterpret_cast<Stage<Format>*>(shared + layout.ring),
                                                      layout.ringDepth, weight, tiling};
    ring.fill(0, Bulk ? fullRingDepth : layout.ringDepth);
    pdlWaitAndTrigger();
    ring.awaitEarlierCopies();
    stageInput<T>(p, shared, layout.inputStride, gainPacks > 0 ? shared + layout.gain : p.normGain);

    // Lanes past the last row of x repeat it, and their sums are dropped.
    const T* const x = reinterpret_cast<const T*>(shared + min(Format::inputRow(), rows - 1) * layout.inputStride) +
                       Format::inputColumn();
    for (int tile = blockIdx.x; tile < tiling.tiles;) {
        const RoundOutput<Format> output{p, tiling, tile, layout.tilesPerRound};
        for (int turn = 0; turn < layout.tilesPerRound && tile < tiling.tiles; ++turn, tile += gridDim.x) {
            float sums[1][4]{};
#pragma unroll 1
            for (int first = 0; first < weight.slabs; first += ringWarps) {
                ring.next(first, [&](const HeldSlab<Format>& held, int slab) {
                    held.multiply(sums, rows, [&](int) { return x + slab * slabColumns<Format>; });
                });
            }
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const int row = 2 * fragmentPair() + i % 2;
                if (row < rows) partialSums[turn * rows + row][warpIndex()][fragmentRow() + i / 2 * 8] = sums[0][i];
            }
        }
        __syncthreads();
        output.finish(p, partialSums);
        if (tile < tiling.tiles) __syncthreads();
    }
    awaitCopyGroups(0);
}

template <class Format>
void launchFormat(const CudaQueue& queue, const LinearProblem& p) {
    constexpr int elementBytes = sizeof(typename Format::Element);
    constexpr int largestStagedGain = 16 << 10;  // Any more could leave a small card no room for the ring.
    constexpr std::size_t staticBytes = 1024;
    const WeightRows weight{p};
    const Tiling tiling{p};
    const auto rows = static_cast<int>(p.rows);

    Layout layout{.inputStride = weight.slabs * slabColumns<Format> * elementBytes + Format::inputPadding,
                  .tilesPerRound = roundSlots / rows};
    layout.gain = rows * layout.inputStride;
    layout.partialSums =
        layout.gain +
        (p.hasNorm && rows == 1 && p.inputs * elementBytes <= largestStagedGain ? p.inputs * elementBytes : 0);
    layout.ring = layout.partialSums + roundSlots * sizeof(PartialSums);
    layout.ringDepth = std::min(countStages(queue, sizeof(Stage<Format>), staticBytes + layout.ring), fullRingDepth);
    const bool bulk = queue.overlapsKernels && layout.ringDepth == fullRingDepth && weight.allowsBulkCopies<Format>();
    launchKernel(queue, bulk ? fewRowKernel<Format, true> : fewRowKernel<Format, false>,
                 {.blocks = std::min(queue.multiprocessors, tiling.tiles),
                  .threads = threads,
                  .sharedBytes = layout.ring + layout.ringDepth * sizeof(Stage<Format>),
                  .sharesMultiprocessor = true},
                 p, weight, tiling, layout);
}

}  // namespace

void launchFewRows(const CudaQueue& queue, const LinearProblem& p) {
    if (tryGemv(queue, p) || tryOneRow(queue, p)) return;
    if (p.quantization != Quantization::None)
        return withQuantizedFormat(p, [&]<class Format>() { launchFormat<Format>(queue, p); });
    withElement(p.type, [&]<class T>() { launchFormat<Dense<T>>(queue, p); });
}

}  // namespace keel::kernels
