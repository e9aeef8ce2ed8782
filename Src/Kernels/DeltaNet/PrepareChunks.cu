// All of the chunked form that does not depend on the state. A block has one key head of one tile, and each of its
// warps has 16 of the rows.
#include "Kernels/Cuda/Fetch.cuh"
#include "Kernels/DeltaNet/TileInputs.cuh"

namespace keel::kernels {
namespace {

constexpr int threads = tileBlocks * warpLanes;

struct Shared {
    alignas(16) UnitRows units[2];
    /// Transposed: the blocks below the diagonal of the matrix to invert, and the inverses of those on it.
    uint4 system[TileFactors::blockAt(tileBlocks, 0)][warpLanes];
    float diagonals[tileBlocks][blockSide][blockSide + 4];
    alignas(8) float strengths[mostChunkedGroup][tileRows];
    float decaySums[mostChunkedGroup][tileRows];  ///< g, in base two.
    Owner owners[tileRows];
    unsigned endsChunk[2];  ///< A bit for each row.

    __device__ std::uint64_t ends() const { return std::uint64_t{endsChunk[1]} << 32 | endsChunk[0]; }
    __device__ int firstOfChunk(int row) const { return 64 - __clzll(ends() & ((std::uint64_t{1} << row) - 1)); }
    __device__ int lastOfChunk(int row) const { return row + __ffsll(ends() >> row) - 1; }
};

/// By one warp, for all the rows of one head.
template <class T>
__device__ void sumDecays(const DeltaNetProblem& p, Shared& shared, int tileStart, int head, TileFactors& factors) {
    // A decay below this is as good as zero, and a larger sum would lose the small decays that follow it.
    constexpr float lowest = -32;

    float* const sums = shared.decaySums[head % p.group()];
    float carried = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int row = half * warpLanes + laneIndex();
        DeltaGates gates;
        if (shared.owners[row].isChunked && p.isLive(tileStart + row)) {
            const std::int64_t index = p.rateIndex(tileStart + row, head);
            gates = DeltaGates::from(loadElement<T>(p.rates, index), loadElement<T>(p.rates, index + p.valueHeads),
                                     p.logRates[head], p.stepBiases[head]);
        }
        float sum = gates.logDecay * log2OfE < lowest ? lowest : gates.logDecay * log2OfE;
        const int before = row - shared.firstOfChunk(row);
#pragma unroll
        for (int distance = 1; distance < warpLanes; distance *= 2) {
            const float earlier = __shfl_up_sync(wholeWarp, sum, distance);
            if (distance <= min(before, laneIndex())) sum += earlier;
        }
        if (before > laneIndex()) sum += carried;
        carried = __shfl_sync(wholeWarp, sum, warpLanes - 1);
        sums[row] = sum;
        shared.strengths[head % p.group()][row] = gates.strength;
    }
    __syncwarp();
    for (int row = laneIndex(); row < tileRows; row += warpLanes) {
        factors.scales.sinceStart[row] = powerOfTwo(sums[row]);
        factors.scales.untilEnd[row] = powerOfTwo(sums[shared.lastOfChunk(row)] - sums[row]);
    }
}

/// The inverse of the identity plus a block that is zero from its diagonal up, by forward substitution.
__device__ BlockSums invertDiagonal(const BlockSums& below, float (&matrix)[blockSide][blockSide + 4]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) matrix[BlockSums::rowOf(i)][BlockSums::columnOf(i)] = below[i];
    __syncwarp();
    float column[blockSide];
#pragma unroll
    for (int row = 0; row < blockSide; ++row) {
        column[row] = row == laneIndex() ? 1 : 0;
#pragma unroll
        for (int earlier = 0; earlier < row; ++earlier) column[row] -= matrix[row][earlier] * column[earlier];
    }
    __syncwarp();
#pragma unroll
    for (int row = 0; row < blockSide; ++row) {
        if (laneIndex() < blockSide) matrix[row][laneIndex()] = column[row];
    }
    __syncwarp();
    BlockSums inverse;
#pragma unroll
    for (int i = 0; i < 8; ++i) inverse[i] = matrix[BlockSums::rowOf(i)][BlockSums::columnOf(i)];
    return inverse;
}

/// The warp's rows of K.K and Q.K, as far as the diagonal.
struct Products {
    BlockSums keys[tileBlocks] = {};
    BlockSums queries[tileBlocks] = {};

    template <class F>
    __device__ void take(const Shared& shared) {
        const int own = uniformWarpIndex();
#pragma unroll 2
        for (int depth = 0; depth < headBlocks; ++depth) {
            const uint4 q = loadBlock(shared.units[0], own, depth);
            const uint4 k = loadBlock(shared.units[1], own, depth);
#pragma unroll
            for (int block = 0; block < tileBlocks; ++block) {
                if (block > own) break;
                const uint4 earlier = loadSecond(shared.units[1], block, depth);
                queries[block].add<F>(q, earlier);
                keys[block].add<F>(k, earlier);
            }
        }
    }
};

/// Whatever lies between two chunks is chosen away and not multiplied away, so that NaN stays in its own sequence.
template <class F>
__device__ void factorize(Shared& shared, const Products& products, int member, TileFactors& factors) {
    const int own = uniformWarpIndex();
    const auto& g = shared.decaySums[member];
    const auto& strengths = shared.strengths[member];
    const auto rowOf = [&](int i) { return own * blockSide + BlockSums::rowOf(i); };
    const auto columnOf = [](int block, int i) { return block * blockSide + BlockSums::columnOf(i); };
    const int firsts[]{shared.firstOfChunk(rowOf(0)), shared.firstOfChunk(rowOf(2))};
    const auto sees = [&](int block, int i) {
        return columnOf(block, i) <= rowOf(i) && columnOf(block, i) >= firsts[i / 2 % 2];
    };
    const auto write = [&](TileFactors::Triangle& to, int block, const auto& element) {
#pragma unroll
        for (int i = 0; i < 8; i += 2) {
            const float2 pair{element(i), element(i + 1)};
            to[TileFactors::blockAt(own, block)][i / 2][laneIndex()] =
                packPair<F>(sees(block, i) ? pair.x : 0, sees(block, i + 1) ? pair.y : 0);
        }
    };

    BlockSums below;
#pragma unroll
    for (int block = 0; block < tileBlocks; ++block) {
        if (block > own) break;
        const BlockSums earlier = acrossBlock(g, block);
        BlockSums decays;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            decays[i] = powerOfTwo(g[rowOf(i)] - earlier[i]);
            const float term = strengths[rowOf(i)] * decays[i] * products.keys[block][i];
            below[i] = sees(block, i) && columnOf(block, i) != rowOf(i) && isfinite(term) ? term : 0;
        }
        write(factors.scores, block, [&](int i) { return decays[i] * products.queries[block][i]; });
        if (block < own)
            shared.system[TileFactors::blockAt(own, block)][laneIndex()] = transposed(rounded<__half>(below));
    }
    const BlockSums diagonal = invertDiagonal(below, shared.diagonals[own]);
    shared.system[TileFactors::blockAt(own, own)][laneIndex()] = transposed(rounded<__half>(diagonal));
    __syncthreads();

    // The inverse times the matrix is zero below the diagonal, which gives each block from those to its right.
    uint4 inverse[tileBlocks] = {};
#pragma unroll
    for (int block = tileBlocks - 1; block >= 0; --block) {
        if (block > own) continue;
        BlockSums result = diagonal;
        if (block < own) {
            BlockSums sum{};
#pragma unroll
            for (int later = block + 1; later < tileBlocks; ++later) {
                if (later <= own)
                    sum.add<__half>(inverse[later], shared.system[TileFactors::blockAt(later, block)][laneIndex()]);
            }
            result = {};
            result.add<__half>(blockOf<__half>([&](int i) { return -sum[i]; }),
                               shared.system[TileFactors::blockAt(block, block)][laneIndex()]);
        }
        inverse[block] = rounded<__half>(result);
        const BlockSums written = acrossBlock(strengths, block);
        write(factors.solve, block, [&](int i) { return result[i] * written[i]; });
    }
    __syncthreads();
}

template <class T, class F>
__global__ __launch_bounds__(threads, 4) void prepareKernel(const __grid_constant__ DeltaNetProblem p,
                                                            TileRecord* records) {
    extern __shared__ uint4 memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const ChunkScratch scratch{p};
    const int tile = static_cast<int>(blockIdx.x / p.keyHeads);
    const int keyHead = static_cast<int>(blockIdx.x % p.keyHeads);
    const int firstHead = keyHead * p.group();
    const int tileStart = tile * tileRows;
    const int row = static_cast<int>(threadIdx.x);

    Owner owner{};
    std::int32_t store = -1;
    if (row < tileRows) {
        shared.owners[row] = owner = ownerOf(p, tileStart + row);
        if (owner.isChunked) store = p.storeOf(tileStart + row);
        const bool continues = owner.isChunked && row + 1 < tileRows && tileStart + row + 1 < owner.end && store < 0;
        const unsigned ends = __ballot_sync(wholeWarp, !continues);
        if (laneIndex() == 0) shared.endsChunk[warpIndex()] = ends;
    }
    const int asked = tileStart + warpIndex() * blockSide + laneIndex() - historyRows;
    const unsigned live = __ballot_sync(wholeWarp, asked >= 0 && asked < p.rows && p.isLive(asked));
    const bool hasChunks = __syncthreads_or(owner.isChunked) != 0;
    // With no trigger, the scan starts on an empty GPU, and its few blocks get a multiprocessor each.
    pdlWait();
    if (row < tileRows && keyHead == 0) {
        scratch.stores[tileStart + row] = store;
        scratch.chunkEnds[tileStart + row] = owner.isChunked ? tileStart + shared.lastOfChunk(row) + 1
                                             : owner.end > 0 ? ChunkScratch::recurrentRow
                                                             : ChunkScratch::paddingRow;
    }
    if (!hasChunks) return;
    if (const int asked = tileStart + row / 2; asked < p.rows) {
        for (int part = 0; part < 2 + p.group(); ++part) {
            const int column = p.columnOf(firstHead + max(part - 2, 0), min(part, 2) * chunkedHeadSize);
            prefetchToL2(static_cast<const T*>(p.qkvz) + p.inputIndex(asked, column + row % 2 * chunkedHeadSize / 2));
        }
    }

    TileFactors* const factors = scratch.factors + (std::int64_t{tile} * p.valueHeads + firstHead);
    if constexpr (leavesRecords<F>) records += std::int64_t{tile} * p.valueHeads + firstHead;
    for (int member = warpIndex(); member < p.group(); member += tileBlocks) {
        sumDecays<T>(p, shared, tileStart, firstHead + member, factors[member]);
        for (int row = laneIndex(); leavesRecords<F> && row < tileRows; row += warpLanes) {
            records[member].decaySums[row] = shared.decaySums[member][row];
            records[member].strengths[row] = shared.strengths[member][row];
        }
    }
    const int firstRow = warpIndex() * blockSide;
    const int column = laneIndex() * laneChannels;
#pragma unroll 1
    for (int part = 0; part < 2 + p.group(); ++part) {
        const bool isValue = part >= 2;
        const int head = firstHead + max(part - 2, 0);
        const int stride = isValue ? p.yWidth() : chunkedHeadSize;
        std::uint16_t* const first =
            (isValue ? static_cast<std::uint16_t*>(p.y) + p.yIndex(tileStart, head)
                     : scratch.units + ChunkScratch::unitIndex(p, tile, keyHead) + part * tileRows * chunkedHeadSize) +
            (firstRow * stride + column);
        float ofOwnRow = 0;
        convolve<T>(p, shared.owners, tileStart, live, head, min(part, 2), [&](WarpRows& rows, unsigned valid) {
            const float factor = isValue ? toRangeOf<F>(rows) : toUnitLength(rows);
            if ((valid >> laneIndex() & 1) != 0) ofOwnRow = factor;
#pragma unroll
            for (int i = 0; i < blockSide; ++i) {
                const uint2 four{packPair<F>(rows[i][0], rows[i][1]), packPair<F>(rows[i][2], rows[i][3])};
                if ((valid >> i & 1) != 0) *reinterpret_cast<uint2*>(first + i * stride) = four;
                if ((valid >> i & 1) != 0 && !isValue) {
                    reinterpret_cast<uint2&>(shared.units[part][firstRow + i][column]) = four;
                }
            }
        });
        if (laneIndex() < blockSide) {
            if (isValue) factors[part - 2].scales.ofValues[firstRow + laneIndex()] = ofOwnRow;
            if (!isValue && leavesRecords<F>) records->overLengths[part][firstRow + laneIndex()] = ofOwnRow;
        }
    }
    __syncthreads();
    Products products;
    products.take<F>(shared);
#pragma unroll 1
    for (int member = 0; member < p.group(); ++member) factorize<F>(shared, products, member, factors[member]);
}

}  // namespace

void prepareChunks(const CudaQueue& queue, const DeltaNetProblem& p, const ChunkRecords& records) {
    const LaunchShape shape{ChunkScratch::tilesOf(p) * p.keyHeads, threads, sizeof(Shared), true};
    const auto kernel = records.tiles != nullptr ? prepareKernel<__nv_bfloat16, __nv_bfloat16>
                        : p.type == DType::BF16  ? prepareKernel<__nv_bfloat16, __half>
                                                 : prepareKernel<__half, __half>;
    launchKernel(queue, kernel, shape, p, records.tiles);
}

}  // namespace keel::kernels
