// With few rows a linear layer is a matter of reading its weights once, and of never letting the memory rest.
//
// Each multiprocessor runs one block, which holds x in shared memory and takes 16 weight rows at a time. Its warps
// share out the slabs of those rows, each through a ring of its own, and add their sums up at the end of the rows.
// A block takes under half of a multiprocessor, so the blocks of the next layers arrive early, and fill their rings
// in the pauses between kernels.

#include <cstdlib>

#include "Kernels/Linear/Epilogue.cuh"
#include "Kernels/Linear/LinearCuda.h"
#include "Kernels/Linear/WeightSlab.cuh"
#include "Kernels/Norm/NormaliseRow.cuh"

namespace keel::kernels {
namespace {

constexpr int warps = 8;
constexpr int threads = warps * warpLanes;

/// Where things lie in shared memory, in bytes.
template <class Format>
struct Layout {
    int stages;
    int inputStride;
    int gain;
    int partialSums;
    int rings;

    Layout(const LinearProblem& p, const WeightRows& weight, int budget) {
        constexpr int elementBytes = sizeof(typename Format::Element);
        inputStride = weight.slabs * slabColumns<Format> * elementBytes + Format::inputPadding;
        gain = static_cast<int>(p.rows) * inputStride;
        partialSums = gain + (p.normGain != nullptr && p.rows == 1 ? static_cast<int>(p.inputs) * elementBytes : 0);
        rings = partialSums + static_cast<int>(2 * warps * p.rows * slabRows * sizeof(float));
        stages = budget;
    }

    std::size_t bytes() const { return rings + stages * warps * sizeof(Slab<Format>); }
};

/// With a gate, a tile is eight gate rows and the eight rows that they multiply.
struct Tiling {
    int outputs;
    bool gated;

    __device__ int outputsPerTile() const { return gated ? slabRows / 2 : slabRows; }
    __device__ int tiles() const { return ceilDiv(outputs, outputsPerTile()); }
    __device__ int weightRow(int tile, int row) const {
        return gated ? min(tile * 8 + row % 8, outputs - 1) + row / 8 * outputs
                     : min(tile * slabRows + row, outputs - 1);
    }
};

/// A warp's slabs, in the order of their use.
template <class Format>
class Ring {
public:
    __device__ Ring(Slab<Format>* slabs, int stages, const WeightRows& weight, Tiling tiling)
        : slabs_(slabs), stages_(stages), weight_(weight), tiling_(tiling) {
        for (int stage = 0; stage < stages; ++stage) fetchInto(slabs[stage]);
    }

    __device__ HeldSlab<Format> next() {
        awaitCopyGroups(stages_ - 1);
        __syncwarp();
        const HeldSlab<Format> held = slabs_[stage_].hold();
        __syncwarp();
        fetchInto(slabs_[stage_]);
        stage_ = stage_ + 1 == stages_ ? 0 : stage_ + 1;
        return held;
    }

    /// Warms L2 with the slabs that follow those in the ring.
    __device__ void prefetch(int count) const {
        int tile = tile_;
        int slab = slab_;
        for (; count > 0 && tile < tiling_.tiles() && slab < weight_.slabs; --count) {
            if (laneIndex() < slabRows)
                prefetchToL2(weight_.codes + std::int64_t{tiling_.weightRow(tile, laneIndex())} * weight_.rowBytes +
                             slab * cacheLineBytes);
            step(tile, slab);
        }
    }

private:
    __device__ void step(int& tile, int& slab) const {
        if ((slab += warps) < weight_.slabs) return;
        slab = warpIndex();
        tile += gridDim.x;
    }

    __device__ void fetchInto(Slab<Format>& slab) {
        if (tile_ < tiling_.tiles()) slab.fetch(weight_, slab_, [&](int row) { return tiling_.weightRow(tile_, row); });
        closeCopyGroup();
        step(tile_, slab_);
    }

    Slab<Format>* slabs_;
    int stages_;
    const WeightRows& weight_;
    Tiling tiling_;
    int stage_ = 0;
    int tile_ = blockIdx.x;
    int slab_ = warpIndex();
};

__device__ void copyPacks(void* to, const void* from, int packs) {
#pragma unroll 8
    for (int pack = threadIdx.x; pack < packs; pack += threads) {
        static_cast<uint4*>(to)[pack] = static_cast<const uint4*>(from)[pack];
    }
}

/// Each thread normalises the packs that it copied, and the gain is staged likewise, so one barrier at the end will do.
template <class T>
__device__ void stageInput(const LinearProblem& p, char* to, int stride, const void* gain) {
    const int packs = static_cast<int>(p.inputs / widePack<T>);
    for (int row = 0; row < p.rows; ++row) {
        auto* const staged = reinterpret_cast<T*>(to + row * stride);
        const T* const x = static_cast<const T*>(p.x) + row * p.inputs;
        for (int pack = packs + threadIdx.x; pack < stride / 16; pack += threads)
            reinterpret_cast<uint4*>(staged)[pack] = {};
        copyPacks(staged, x, packs);
        if (gain != nullptr)
            normaliseRow<T, widePack<T>>(p.normKind, p.normEpsilon, p.inputs, staged, gain, p.normBias, staged);
    }
    __syncthreads();
}

/// One element of y, from the start of its tile, when its operands are requested, to the end.
template <class T>
class Output {
public:
    __device__ Output(const LinearProblem& p, Tiling tiling, int tile)
        : column_(tile * tiling.outputsPerTile() + threadIdx.x % slabRows),
          isMine_(threadIdx.x / slabRows < p.rows && threadIdx.x % slabRows < tiling.outputsPerTile() &&
                  column_ < tiling.outputs) {
        if (!isMine_) return;
        terms_ = {p, column_};
        if (p.gated) factorTerms_ = {p, column_ + p.outputs};
        residual_ = loadOutputOperand<T>(p, p.residual, place(p));
    }

    /// The partial sums are [warp][row of x][row of the tile].
    __device__ void finish(const LinearProblem& p, const float* partialSums) const {
        if (!isMine_) return;
        const auto sumAt = [&](int index) {
            float sum = 0;
#pragma unroll
            for (int warp = 0; warp < warps; ++warp)
                sum += partialSums[warp * static_cast<int>(p.rows) * slabRows + index];
            return sum;
        };
        const float factor = p.gated ? factorTerms_(sumAt(threadIdx.x + slabRows / 2)) : 1;
        storeOutput<T>(p, place(p), activate(p.activation, terms_(sumAt(threadIdx.x))) * factor + residual_);
    }

private:
    __device__ std::int64_t place(const LinearProblem& p) const { return threadIdx.x / slabRows * p.outputs + column_; }

    int column_;
    bool isMine_;
    RowTerms<T> terms_;
    RowTerms<T> factorTerms_;
    float residual_ = 0;
};

template <class Format>
__global__ __launch_bounds__(threads, 4) void fewRowKernel(const __grid_constant__ LinearProblem p,
                                                           const __grid_constant__ WeightRows weight,
                                                           Layout<Format> layout, int knob) {
    using T = typename Format::Element;
    extern __shared__ uint4 memory[];
    char* const shared = reinterpret_cast<char*>(memory);
    const Tiling tiling{static_cast<int>(p.outputs), p.gated};
    const int rows = static_cast<int>(p.rows);

    if ((knob & 3) == 0) admitSuccessor();
    Ring<Format> ring{reinterpret_cast<Slab<Format>*>(shared + layout.rings) + warpIndex() * layout.stages,
                      layout.stages, weight, tiling};
    ring.prefetch(knob >> 2);
    const bool stagesGain = layout.partialSums > layout.gain;
    if (stagesGain) copyPacks(shared + layout.gain, p.normGain, static_cast<int>(p.inputs / widePack<T>));
    awaitPredecessor();
    if ((knob & 3) == 1) admitSuccessor();
    stageInput<T>(p, shared, layout.inputStride, stagesGain ? shared + layout.gain : p.normGain);

    // Lanes past the last row of x repeat it, and their sums are dropped.
    const T* const x = reinterpret_cast<const T*>(shared + min(fragmentRow(), rows - 1) * layout.inputStride);
    int turn = 0;
    for (int tile = blockIdx.x; tile < tiling.tiles(); tile += gridDim.x, turn ^= 1) {
        if ((knob & 3) == 2 && tile + gridDim.x >= tiling.tiles()) admitSuccessor();
        const Output<T> output{p, tiling, tile};
        float sums[1][4]{};
        for (int slab = warpIndex(); slab < weight.slabs; slab += warps) {
            ring.next().multiply(sums, rows, [&](int) { return x + slab * slabColumns<Format>; });
        }

        // Two buffers take turns, so that one barrier serves a tile.
        float* const partialSums =
            reinterpret_cast<float*>(shared + layout.partialSums) + turn * warps * rows * slabRows;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int row = 2 * fragmentPair() + i % 2;
            if (row < rows) partialSums[(warpIndex() * rows + row) * slabRows + fragmentRow() + i / 2 * 8] = sums[0][i];
        }
        __syncthreads();
        output.finish(p, partialSums);
    }
    awaitCopyGroups(0);
}

int knobOf(const char* name, int otherwise) {
    const char* text = std::getenv(name);
    return text ? std::atoi(text) : otherwise;
}

template <class Format>
void launchFormat(const CudaQueue& queue, const LinearProblem& p) {
    const WeightRows weight{p};
    Layout<Format> layout{p, weight, knobOf("KS", 5)};
    while (layout.stages > 1 && layout.bytes() > queue.sharedBytesLimit - 1024) --layout.stages;
    const std::int64_t tiles = ceilDiv(p.outputs, p.gated ? slabRows / 2 : slabRows);
    launchKernel(queue, fewRowKernel<Format>,
                 {.blocks = std::min<std::int64_t>(queue.multiprocessors * knobOf("KB", 1), tiles),
                  .threads = threads,
                  .sharedBytes = layout.bytes(),
                  .sharesMultiprocessor = true},
                 p, weight, layout, knobOf("KT", 0) + 4 * knobOf("KP", 0));
}

}  // namespace

void launchFewRows(const CudaQueue& queue, const LinearProblem& p) {
    if (p.quantization == Quantization::None)
        return withElement(p.type, [&]<class T>() { launchFormat<Dense<T>>(queue, p); });
    withQuantizedFormat(p, [&]<class Format>() { launchFormat<Format>(queue, p); });
}

}  // namespace keel::kernels
