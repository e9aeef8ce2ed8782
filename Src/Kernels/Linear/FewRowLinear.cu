// With few rows a linear layer is a matter of reading its weights once, at the speed of memory.
//
// Each multiprocessor runs one block, which holds x in shared memory. A warp takes a weight row at a time, in chunks
// of eight 16-byte loads to a lane. A block uses half of the registers, so the next layer's block fits beside it and
// has its first chunk on the way before this one ends.

#include "Kernels/Cuda/Activate.cuh"
#include "Kernels/Cuda/Fetch.cuh"
#include "Kernels/Linear/FewRowLinear.h"
#include "Kernels/Norm/NormaliseRow.cuh"

namespace keel::kernels {
namespace {

constexpr int warps = 16;
constexpr int threads = warps * warpLanes;
constexpr int laneLoads = 8;
constexpr int chunkPacks = laneLoads * warpLanes;

/// A warp's walk through its weight rows, with one chunk held in registers.
struct WeightStream {
    const uint4* weights;
    int rowPacks;
    uint4 chunk[laneLoads];

    __device__ void fetch(std::int64_t row, int start) {
        const uint4* const from = weights + row * rowPacks + start + laneIndex();
#pragma unroll
        for (int i = 0; i < laneLoads; ++i) {
            if (start + i * warpLanes + laneIndex() < rowPacks) chunk[i] = loadStreaming(from + i * warpLanes);
        }
    }

    template <class T, int Rows>
    __device__ void accumulate(const uint4* x, int start, float (&sums)[Rows]) const {
#pragma unroll
        for (int i = 0; i < laneLoads; ++i) {
            const int pack = start + i * warpLanes + laneIndex();
            if (pack >= rowPacks) break;
            const auto weight = unpack<T>(chunk[i]);
#pragma unroll
            for (int row = 0; row < Rows; ++row) {
                const auto input = loadPack<T, widePack<T>>(x + row * rowPacks + pack, 0);
#pragma unroll
                for (int e = 0; e < widePack<T>; ++e) sums[row] += weight[e] * input[e];
            }
        }
    }
};

template <class T, int Rows>
__device__ void stageInput(const LinearProblem& p, uint4* staged, int rowPacks) {
    const int livePacks = static_cast<int>(p.rows) * rowPacks;
    if (p.normGain != nullptr) {
        for (int row = 0; row < p.rows; ++row) {
            normaliseRow<T, widePack<T>>(p.normKind, p.normEpsilon, p.inputs,
                                         static_cast<const T*>(p.x) + row * p.inputs, p.normGain, p.normBias,
                                         reinterpret_cast<T*>(staged + row * rowPacks));
        }
    }
    for (int pack = (p.normGain != nullptr ? livePacks : 0) + threadIdx.x; pack < Rows * rowPacks; pack += threads) {
        copyToShared(staged + pack, static_cast<const uint4*>(p.x) + min(pack, livePacks - 1), pack < livePacks);
    }
    awaitSharedCopies();
}

template <class T, int Rows>
__global__ __launch_bounds__(threads, Rows == 1 ? 2 : 1) void fewRowKernel(LinearProblem p) {
    extern __shared__ uint4 staged[];
    const int rowPacks = static_cast<int>(p.inputs / widePack<T>);
    const int stride = static_cast<int>(gridDim.x) * warps;
    std::int64_t output = warpIndex() * gridDim.x + blockIdx.x;

    WeightStream stream{static_cast<const uint4*>(p.weight), rowPacks};
    if (output < p.outputs) stream.fetch(output, 0);
    for (int pack = threadIdx.x; p.normGain != nullptr && pack < rowPacks; pack += threads) {
        prefetchToL2(static_cast<const uint4*>(p.normGain) + pack);
    }
    awaitPredecessor();
    admitSuccessor();
    stageInput<T, Rows>(p, staged, rowPacks);

    // Lane r finishes row r of y.
    const bool finishes = laneIndex() < p.rows;
    const auto loadOperand = [&](const void* data, std::int64_t index) {
        if (data == nullptr || !finishes) return 0.0F;
        return p.outputType == DType::F32 ? loadElement<float>(data, index) : loadElement<T>(data, index);
    };
    for (; output < p.outputs; output += stride) {
        const std::int64_t place = laneIndex() * p.outputs + output;
        const float residual = loadOperand(p.residual, place);
        float result = 0;
        for (int half = 0; half <= static_cast<int>(p.gated); ++half) {
            const std::int64_t row = output + half * p.outputs;
            const std::int64_t nextRow = half < p.gated                ? row + p.outputs
                                         : output + stride < p.outputs ? output + stride
                                                                       : -1;
            float value = loadOperand(p.bias, row);
            float sums[Rows]{};
            for (int start = 0; start < rowPacks; start += chunkPacks) {
                const bool rowEnds = start + chunkPacks >= rowPacks;
                stream.accumulate<T>(staged, start, sums);
                if (!rowEnds || nextRow >= 0) stream.fetch(rowEnds ? nextRow : row, rowEnds ? 0 : start + chunkPacks);
            }
#pragma unroll
            for (int r = 0; r < Rows; ++r) {
                const float sum = reduceLanes(sums[r], Sum{});
                if (r == laneIndex()) value += sum;
            }
            result = half == 0 ? activate(p.activation, value) : result * value;
        }
        if (!finishes) continue;
        p.outputType == DType::F32 ? storeElement<float>(p.y, place, result + residual)
                                   : storeElement<T>(p.y, place, result + residual);
    }
}

}  // namespace

void launchFewRows(const CudaQueue& queue, const LinearProblem& p) {
    withElement(p.type, [&]<class T>() {
        const auto launchHolding = [&](auto kernel, int rows) {
            launchKernel(queue, kernel,
                         {.blocks = std::min<std::int64_t>(queue.multiprocessors, p.outputs),
                          .threads = threads,
                          .sharedBytes = rows * p.inputs * sizeof(T),
                          .sharesMultiprocessor = true},
                         p);
        };
        if (p.rows == 1) return launchHolding(fewRowKernel<T, 1>, 1);
        if (p.rows == 2) return launchHolding(fewRowKernel<T, 2>, 2);
        launchHolding(fewRowKernel<T, fewRowLimit>, fewRowLimit);
    });
}

}  // namespace keel::kernels
