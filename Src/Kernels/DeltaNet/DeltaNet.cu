#include "Kernels/Cuda/Packs.cuh"
#include "Kernels/Cuda/TensorCores.cuh"
#include "Kernels/DeltaNet/Chunks.h"
#include "Kernels/DeltaNet/Sigmoid.cuh"

namespace keel::kernels {
namespace {

constexpr int pack = 8;
constexpr int headLanes = chunkedHeadSize / pack;

/// Turns the chunks' O into y, in place, and zeroes the padding.
template <class T>
__global__ void gatedNormKernel(const __grid_constant__ DeltaNetProblem p) {
    const std::int64_t index = gridThread() * pack;
    const int row = static_cast<int>(index / chunkedHeadSize / p.valueHeads);
    const int column = static_cast<int>(index - p.yIndex(row, 0));
    const Floats<pack> gains = loadPack<T, pack>(p.gain, column % chunkedHeadSize);
    const bool isLive = row < p.rows && p.isLive(row);
    pdlWaitAndTrigger();

    const std::int32_t mark = row < p.rows ? ChunkScratch{p}.chunkEnds[row] : ChunkScratch::recurrentRow;
    const bool hasResult = isLive && mark > ChunkScratch::recurrentRow;
    Floats<pack> y = hasResult ? loadPack<__half, pack>(p.y, index) : Floats<pack>{};
    const Floats<pack> gates = hasResult ? loadPack<T, pack>(p.qkvz, p.gateIndex(row, 0) + column) : Floats<pack>{};
    const float scale = hasResult ? ChunkScratch{p}.readScaleOf(p, mark, column) : 0;
    float squares = 0;
#pragma unroll
    for (int i = 0; i < pack; ++i) {
        y[i] *= scale * rsqrtf(float{chunkedHeadSize});
        squares += y[i] * y[i];
    }
    const float factor = rsqrtf(reduceLanes<1, headLanes>(squares, Sum{}) / chunkedHeadSize + p.normEpsilon);
#pragma unroll
    for (int i = 0; i < pack; ++i) y[i] = hasResult ? y[i] * factor * gains[i] * gates[i] * quickSigmoid(gates[i]) : 0;
    if (mark != ChunkScratch::recurrentRow) storePack<T, pack>(p.y, index, y);
}

}  // namespace

void launch(const CudaQueue& queue, const DeltaNetProblem& p) {
    runRecurrence(queue, p);
    if (p.chunks == nullptr) return;
    prepareChunks(queue, p);
    scanChunks(queue, {p});
    withNarrowElement(p.type, [&]<class T>() {
        launchKernel(queue, gatedNormKernel<T>, threadPerPack(p.yIndex(p.rows, 0) / pack), p);
    });
}

}  // namespace keel::kernels
