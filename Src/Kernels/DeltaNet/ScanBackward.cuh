#pragma once

#include "Kernels/DeltaNet/Scan.cuh"

// The sequential part of the gradient. With G the gradient of the state after a chunk, and then before it:
//
//     dU = scores^T dO + exp(g[last] - g) * K G
//     dV = solve^T dU
//     G  = exp(g[last]) * G + Q (exp(g) * dO) - K (exp(g) * dV)
namespace keel::kernels {

template <class Products>
class HeadScanBack {
public:
    __device__ HeadScanBack(const ScanProblem& problem, const ScanPlace& place, ScanStages& shared)
        : problem_(problem), place_(place), shared_(shared) {}

    __device__ void run(int sequence) {
        const int first = problem_.p.offsetOf(sequence);
        const auto chunkBefore = [&](int end) { return Chunk{max(first, (end - 1) / tileRows * tileRows), end}; };
        Chunk chunk = chunkBefore(problem_.p.offsetOf(sequence + 1));
        fetch(chunk, 0);
        ScanStages::await<Products>();
        for (int turn = 0; chunk.end > first; turn ^= 1) {
            const Chunk next = chunkBefore(chunk.first);
            step(chunk, next, turn);
            chunk = next;
        }
    }

private:
    using F = __nv_bfloat16;

    __device__ void fetch(const Chunk& chunk, int turn) {
        place_.valuesIn(problem_.p, problem_.p.y).fetch(chunk, fetched_);
        place_.fetch(problem_.p, chunk, shared_, turn);
    }

    __device__ void step(const Chunk& chunk, const Chunk& next, int turn) {
        const ScanStages::Panels& panels = shared_.panels[turn];
        const TileScales& scales = shared_.scales[turn];
        TileRecord& record = place_.recordOf(problem_.p, problem_.records.tiles, chunk);
        uint4 later[headBlocks];
        gradient_.round<F>(later, chunk.has(tileRows - 1) ? &record.gradientAfter : nullptr, place_.valueBlock());
        BlockSums sums[tileBlocks] = {};
        __syncthreads();
        Products::template start<F, Layout::Transposed>(sums, later, panels.keys);
        uint4 dReads[tileBlocks];
        WarpValues::arrange(fetched_, dReads);
        if (next.first < next.end) fetch(next, turn ^ 1);
        gradient_.scale(scales.sinceStart[(chunk.end - 1) % tileRows]);

        Products::template await<0>(sums);
        uint4 terms[tileBlocks];
#pragma unroll
        for (int block = 0; block < tileBlocks; ++block) {
            sums[block].scale(acrossBlock(scales.untilEnd, block));
            const Floats<8> dRead = unpack<F>(dReads[block]);
            const BlockSums since = acrossBlock(scales.sinceStart, block);
            terms[block] = chunk.masked<F>(block, [&](int i) { return since[i] * dRead[i]; });
        }
        Products::template start<F, Layout::Triangle>(sums, dReads, panels.scores);
        Products::template start<F, Layout::Plain>(gradient_.blocks, terms, panels.queries);

        Products::template await<1>(sums);
        uint4 dChanges[tileBlocks];
#pragma unroll
        for (int block = 0; block < tileBlocks; ++block) {
            dChanges[block] = chunk.masked<F>(block, [&](int i) { return sums[block][i]; });
        }
        BlockSums dValues[tileBlocks] = {};
        Products::template start<F, Layout::Triangle>(dValues, dChanges, panels.solve);
        Products::template await<0>(gradient_.blocks);
        Products::template await<0>(dValues);
#pragma unroll
        for (int block = 0; block < tileBlocks; ++block) {
            const BlockSums since = acrossBlock(scales.sinceStart, block);
            terms[block] = chunk.masked<F>(block, [&](int i) { return -since[i] * dValues[block][i]; });
        }
        Products::template start<F, Layout::Plain>(gradient_.blocks, terms, panels.keys);
        ScanStages::await<Products>();
        const WarpValues result = place_.valuesIn(problem_.p, problem_.dChannels, 3 * chunkedHeadSize);
#pragma unroll
        for (int block = 0; block < tileBlocks; ++block) result.write(chunk, block, rounded<F>(dValues[block]));
        Products::template await<0>(gradient_.blocks);
    }

    const ScanProblem& problem_;
    const ScanPlace place_;
    ScanStages& shared_;
    WarpValues::Fetched fetched_;
    WarpState gradient_;
};

}  // namespace keel::kernels
