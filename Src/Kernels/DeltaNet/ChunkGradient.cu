// The chunked form backwards, in bf16. With G the gradient of the state after a chunk, and then before it:
//
//     dU = scores^T dO + exp(g[last] - g) * K G
//     dV = solve^T dU
//     G  = exp(g[last]) * G + Q (exp(g) * dO) - K (exp(g) * dV)
#include "Kernels/DeltaNet/DeltaNetGradient.h"
#include "Kernels/DeltaNet/Scan.cuh"

namespace keel::kernels {
namespace {

using F = __nv_bfloat16;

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
    pdlWaitAndTrigger();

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
            const float sigmoid = __fdividef(1, 1 + __expf(-z[i]));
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

__device__ void stepBack(const Chunk& chunk, const ScanStage& stage, const uint4 (&dReads)[tileBlocks],
                         WarpState& gradient, const WarpValues& dValues) {
    const TileFactors& factors = stage.factors;
    BlockSums sums[tileBlocks] = {};
#pragma unroll
    for (int depth = 0; depth < headBlocks; ++depth) {
        const uint4 later = rounded<F>(gradient.blocks[depth]);
#pragma unroll
        for (int block = 0; block < tileBlocks; ++block)
            sums[block].add<F>(later, loadSecond(stage.keys, block, depth));
    }
    gradient.scale(factors.sinceStart[(chunk.end - 1) % tileRows]);

    uint4 dChanges[tileBlocks];
#pragma unroll
    for (int block = tileBlocks - 1; block >= 0; --block) {
        const BlockSums sinceStart = acrossBlock(factors.sinceStart, block);
        const BlockSums untilEnd = acrossBlock(factors.untilEnd, block);
        const Floats<8> dRead = unpack<F>(dReads[block]);
        gradient.add<F>(chunk.masked<F>(block, [&](int i) { return sinceStart[i] * dRead[i]; }), stage.queries, block);
#pragma unroll
        for (int i = 0; i < 8; ++i) sums[block][i] *= untilEnd[i];
#pragma unroll
        for (int later = block; later < tileBlocks; ++later) {
            sums[block].add<F>(dReads[later], transposed(blockIn(factors.scores, later, block)));
        }
        dChanges[block] = chunk.masked<F>(block, [&](int i) { return sums[block][i]; });
        BlockSums dValue{};
#pragma unroll
        for (int later = block; later < tileBlocks; ++later) {
            dValue.add<F>(dChanges[later], transposed(blockIn(factors.solve, later, block)));
        }
        gradient.add<F>(chunk.masked<F>(block, [&](int i) { return -sinceStart[i] * dValue[i]; }), stage.keys, block);
        dValues.write(chunk, block, rounded<F>(dValue));
    }
}

__global__ __launch_bounds__(scanThreads,
                             2) void scanBackKernel(const __grid_constant__ DeltaNetGradientProblem problem) {
    extern __shared__ uint4 memory[];
    auto* const stages = reinterpret_cast<ScanStage*>(memory);
    const DeltaNetProblem& p = problem.forward;
    const ChunkScratch scratch{p};
    const ScanPlace place{p};
    const WarpValues dReads = place.valuesIn(p, p.y);
    const WarpValues dValues = place.valuesIn(p, problem.dChannels, 3 * chunkedHeadSize);
    pdlWaitAndTrigger();
    place.forSequences(p, [&](int sequence) {
        const int first = p.offsetOf(sequence);
        const auto chunkBefore = [&](int end) { return Chunk{max(first, (end - 1) / tileRows * tileRows), end}; };
        WarpValues::Fetched fetched;
        const auto fetch = [&](const Chunk& chunk, int turn) {
            stages[turn].fetch(p, scratch, chunk, place.head, place.keyHead);
            dReads.fetch(chunk, fetched);
        };
        WarpState gradient;
        Chunk chunk = chunkBefore(p.offsetOf(sequence + 1));
        fetch(chunk, 0);
        for (int turn = 0; chunk.end > first; turn ^= 1) {
            const Chunk next = chunkBefore(chunk.first);
            uint4 given[tileBlocks];
            WarpValues::arrange(fetched, given);
            awaitSharedCopies();
            if (next.end > first) fetch(next, turn ^ 1);
            if (chunk.has(tileRows - 1)) {
                gradient.record<F>(place.recordOf(p, problem.records.tiles, chunk).gradientAfter, place.valueBlock());
            }
            stepBack(chunk, stages[turn], given, gradient, dValues);
            chunk = next;
        }
    });
}

}  // namespace

void chunkGradient(const CudaQueue& queue, const DeltaNetGradientProblem& problem) {
    const DeltaNetProblem& p = problem.forward;
    prepareChunks(queue, p, problem.records);
    scanChunks(queue, p, problem.records);
    launchKernel(queue, normGradientKernel, {ChunkScratch::tilesOf(p) * p.valueHeads, normThreads}, problem);
    launchKernel(queue, scanBackKernel, ScanPlace::shapeFor(p, 2 * sizeof(ScanStage)), problem);
    tileGradient(queue, problem);
}

}  // namespace keel::kernels
