// The chunked form backwards, in bf16.
#include "Kernels/DeltaNet/DeltaNetGradient.h"
#include "Kernels/DeltaNet/Sigmoid.cuh"

namespace keel::kernels {
namespace {

using F = __nv_bfloat16;

constexpr int packElements = widePack<F>;
constexpr int headLanes = chunkedHeadSize / packElements;
constexpr int normThreads = 256;
constexpr int normRows = normThreads / headLanes;

/// Takes dy back through the gate and the norm, and replaces O with dO. A block has one head of one tile.
__global__ __launch_bounds__(normThreads) void normGradientKernel(
    const __grid_constant__ DeltaNetGradientProblem problem) {
    using Pack = Floats<packElements>;
    __shared__ float gainSums[normRows][chunkedHeadSize];
    const DeltaNetProblem& p = problem.forward;
    const int head = static_cast<int>(blockIdx.x % p.valueHeads);
    const int column = static_cast<int>(threadIdx.x % headLanes * packElements);
    const Pack gains = loadPack<F, packElements>(p.gain, column);
    const int used = p.offsetOf(p.sequences);
    pdlWait();  // As in the first kernel, because a scan follows.

    Pack dGains{};
#pragma unroll 2
    for (int first = 0; first < tileRows; first += normRows) {
        const int row = static_cast<int>(blockIdx.x / p.valueHeads * tileRows + first + threadIdx.x / headLanes);
        const std::int64_t index = p.yIndex(row, head) + column;
        const std::int64_t gateIndex = p.gateIndex(row, head) + column;
        const Pack read = row < used ? loadPack<F, packElements>(p.y, index) : Pack{};
        const Pack dy = row < used ? loadPack<F, packElements>(problem.dy, index) : Pack{};
        const Pack z = row < used ? loadPack<F, packElements>(p.qkvz, gateIndex) : Pack{};
        const auto meanWithRead = [&](const Pack& x) {
            float sum = 0;
#pragma unroll
            for (int i = 0; i < packElements; ++i) sum += x[i] * read[i];
            return reduceLanes<1, headLanes>(sum, Sum{}) / chunkedHeadSize;
        };
        const float factor = rsqrtf(meanWithRead(read) + chunkedHeadSize * p.normEpsilon);
        Pack dz;
        Pack dRead;
#pragma unroll
        for (int i = 0; i < packElements; ++i) {
            const float sigmoid = quickSigmoid(z[i]);
            dz[i] = dy[i] * read[i] * factor * gains[i] * siluSlope(z[i], sigmoid);
            dRead[i] = dy[i] * z[i] * sigmoid * factor;
            if (row < used) dGains[i] += dRead[i] * read[i];
            dRead[i] *= gains[i];
        }
        const float slope = meanWithRead(dRead) * factor * factor;
#pragma unroll
        for (int i = 0; i < packElements; ++i) dRead[i] -= slope * read[i];
        if (row >= used) continue;
        storePack<F, packElements>(problem.dqkvz, gateIndex, dz);
        storePack<F, packElements>(p.y, index, dRead);
    }
#pragma unroll
    for (int i = 0; i < packElements; ++i) gainSums[threadIdx.x / headLanes][column + i] = dGains[i];
    __syncthreads();
    if (threadIdx.x >= chunkedHeadSize) return;
    float sum = 0;
    for (const auto& share : gainSums) sum += share[threadIdx.x];
    problem.gainParts[std::int64_t{blockIdx.x} * chunkedHeadSize + threadIdx.x] = sum;
}

}  // namespace

void chunkGradient(const CudaQueue& queue, const DeltaNetGradientProblem& problem) {
    const DeltaNetProblem& p = problem.forward;
    prepareChunks(queue, p, problem.records);
    scanChunks(queue, {p, problem.records});
    launchKernel(queue, normGradientKernel, {ChunkScratch::tilesOf(p) * p.valueHeads, normThreads}, problem);
    scanChunks(queue, {p, problem.records, problem.dChannels});
    tileGradient(queue, problem);
}

}  // namespace keel::kernels
