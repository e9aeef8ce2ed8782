// A GEMM on mma.sync that dequantizes weights in registers, for a batch too large to hold whole in shared memory.
//
// A block computes 128 outputs for up to 64 rows. Each warp takes 16 weight rows, a slab at a time, and all share the
// matching columns of x. If that makes too few blocks the inputs are split among more (split-K), and a second kernel
// adds up their parts in order.

#include "Kernels/Cuda/Packs.cuh"
#include "Kernels/Linear/Epilogue.cuh"
#include "Kernels/Linear/LinearCuda.h"
#include "Kernels/Linear/WeightSlab.cuh"

namespace keel::kernels {
namespace {

constexpr int warps = tiledOutputs / slabRows;
constexpr int threads = warps * warpLanes;
constexpr int rowTiles = tiledRows / 8;

template <class Format>
constexpr int inputStride = slabColumns<Format> + Format::inputPadding / 2;

/// A stage holds each warp's slab, and then the rows of x.
template <class Format>
__host__ __device__ int stageBytes(std::int64_t rows) {
    return sizeof(Slabs<Format, warps>) + (rows < tiledRows ? rows : tiledRows) * inputStride<Format> * 2;
}

/// A block's sums pass through the stages' memory, which has room for them, so that one short loop writes them out.
using StagedSums = float[tiledOutputs + 4];

template <class Format>
__device__ void finish(const LinearProblem& p, const RowTerms<Format>& terms, std::int64_t place, float sum,
                       const OutputOperand<typename Format::Element>& residual) {
    storeOutput<typename Format::Element>(p, place, activate(p.activation, terms(p, sum)) + residual.value(p));
}

/// A thread keeps to one column.
template <class Format>
__device__ void writeSums(const LinearProblem& p, const StagedSums* staged, std::int64_t firstRow, int rows,
                          int firstOutput, int split) {
    constexpr int step = threads / tiledOutputs;
    constexpr int batch = 4;  // Of residuals, whose loads overlap.
    const int own = threadIdx.x % tiledOutputs;
    if (firstOutput + own >= p.outputs) return;
    const auto placeOf = [&](int row) { return (firstRow + row) * p.outputs + firstOutput + own; };
    if (p.splits > 1) {
        float* const part = static_cast<float*>(p.scratch) + split * p.rows * p.outputs;
        for (int row = threadIdx.x / tiledOutputs; row < rows; row += step) part[placeOf(row)] = staged[row][own];
        return;
    }
    const RowTerms<Format> terms{p, firstOutput + own};
#pragma unroll 1
    for (int first = threadIdx.x / tiledOutputs; first < rows; first += batch * step) {
        OutputOperand<typename Format::Element> residuals[batch];
#pragma unroll
        for (int i = 0; i < batch; ++i) residuals[i] = {p, p.residual, placeOf(min(first + i * step, rows - 1))};
#pragma unroll
        for (int i = 0; i < batch; ++i) {
            if (const int row = first + i * step; row < rows)
                finish(p, terms, placeOf(row), staged[row][own], residuals[i]);
        }
    }
}

template <class Format, class T>
__device__ void fetchInput(const LinearProblem& p, T* to, const T* x, int rows, int slab, bool wide) {
    constexpr int columns = slabColumns<Format>;
    if (wide) {
        for (int i = threadIdx.x * 8; i < rows * columns; i += threads * 8) {
            const int column = slab * columns + i % columns;
            copyToShared(to + i / columns * inputStride<Format> + i % columns, x + i / columns * p.inputs + column,
                         column < p.inputs);
        }
        return;
    }
    for (int i = threadIdx.x; i < rows * columns; i += threads) {
        const int column = slab * columns + i % columns;
        to[i / columns * inputStride<Format> + i % columns] =
            column < p.inputs ? x[i / columns * p.inputs + column] : T{0.0F};
    }
}

template <class Format, int Tiles>
__global__ __launch_bounds__(threads) void tiledKernel(const __grid_constant__ LinearProblem p,
                                                       const __grid_constant__ WeightRows weight, int stages,
                                                       bool wide) {
    using T = typename Format::Element;
    static_assert(tiledRows * sizeof(StagedSums) <= sizeof(Slabs<Format, warps>) + tiledRows * inputStride<Format> * 2);
    extern __shared__ uint4 memory[];
    pdlWaitAndTrigger();

    // Blocks that share weights are neighbours, so that L2 serves all but the first.
    const std::int64_t rowBlocks = ceilDiv(p.rows, tiledRows);
    const std::int64_t firstRow = blockIdx.x % rowBlocks * tiledRows;
    const int split = static_cast<int>(blockIdx.x / rowBlocks % p.splits);
    const int firstOutput = static_cast<int>(blockIdx.x / rowBlocks / p.splits) * tiledOutputs;
    const int rows = static_cast<int>(min(p.rows - firstRow, std::int64_t{tiledRows}));
    const int begin = split * weight.slabs / p.splits;
    const int end = (split + 1) * weight.slabs / p.splits;

    const auto slabsAt = [&](int stage) {
        return reinterpret_cast<Slabs<Format, warps>*>(memory + stage * stageBytes<Format>(p.rows) / 16);
    };
    const auto inputAt = [&](int stage) { return reinterpret_cast<T*>(slabsAt(stage) + 1); };
    const auto fetch = [&](int stage, int slab) {
        if (slab < end) {
            const auto rowOf = [&](int row) {
                return min(firstOutput + warpIndex() * slabRows + row, static_cast<int>(p.outputs) - 1);
            };
            // Here the slabs that lie side by side are the warps' rows, and not one row's parts.
            slabsAt(stage)->fetchCodes(warpIndex(), weight, slab, rowOf);
            slabsAt(stage)->fetchGroups(warpIndex(), weight, slab, rowOf);
            fetchInput<Format>(p, inputAt(stage), static_cast<const T*>(p.x) + firstRow * p.inputs, rows, slab, wide);
        }
        closeCopyGroup();
    };

    for (int stage = 0; stage < stages; ++stage) fetch(stage, begin + stage);
    float sums[Tiles][4]{};
    for (int slab = begin, stage = 0; slab < end; ++slab, stage = stage + 1 == stages ? 0 : stage + 1) {
        awaitCopyGroups(stages - 1);
        __syncthreads();
        slabsAt(stage)->hold(warpIndex(), cacheLineBytes).multiply(sums, rows, [&](int tile) {
            return inputAt(stage) + min(tile * 8 + Format::inputRow(), rows - 1) * inputStride<Format> +
                   Format::inputColumn();
        });
        __syncthreads();
        fetch(stage, slab + stages);
    }

    auto* const staged = reinterpret_cast<StagedSums*>(memory);
#pragma unroll
    for (int i = 0; i < 4 * Tiles; ++i) {
        const int row = i / 4 * 8 + 2 * fragmentPair() + i % 2;
        if (row < rows) staged[row][warpIndex() * slabRows + fragmentRow() + i / 2 % 2 * 8] = sums[i / 4][i % 4];
    }
    __syncthreads();
    writeSums<Format>(p, staged, firstRow, rows, firstOutput, split);
}

template <class Format>
__global__ void addSplitsKernel(LinearProblem p) {
    pdlWaitAndTrigger();
    const auto [row, column] = placeOfThread<1>(p.outputs);
    if (row >= p.rows) return;
    float sum = 0;
    for (int split = 0; split < p.splits; ++split)
        sum += static_cast<float*>(p.scratch)[(split * p.rows + row) * p.outputs + column];
    const std::int64_t place = row * p.outputs + column;
    finish<Format>(p, {p, column}, place, sum, {p, p.residual, place});
}

}  // namespace

void launchTiled(const CudaQueue& queue, const LinearProblem& p) {
    withQuantizedFormat(p, [&]<class Format>() {
        // Two blocks to a multiprocessor where each still has two stages, so that one computes while the other waits.
        const std::size_t bytes = stageBytes<Format>(p.rows);
        const std::int64_t blocks = ceilDiv(p.rows, tiledRows) * ceilDiv(p.outputs, tiledOutputs) * p.splits;
        const int room = countStages(queue, bytes, 2048);
        const bool pairs = blocks > queue.multiprocessors && room >= 4;
        const int stages = std::min(room / (pairs ? 2 : 1), maxOpenCopyGroups);
        launchKernel(queue,
                     p.rows <= 16   ? tiledKernel<Format, 2>
                     : p.rows <= 32 ? tiledKernel<Format, 4>
                                    : tiledKernel<Format, rowTiles>,
                     {blocks, threads, stages * bytes}, p, WeightRows{p}, stages,
                     allowsWidePacks(p.type, p.inputs, p.x));
        if (p.splits > 1) launchKernel(queue, addSplitsKernel<Format>, threadPerPack(p.rows * p.outputs), p);
    });
}

}  // namespace keel::kernels
