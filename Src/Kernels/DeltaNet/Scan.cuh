#pragma once

#include <algorithm>
#include <cstdint>

#include "Kernels/Cuda/Fetch.cuh"
#include "Kernels/DeltaNet/Blocks.cuh"

// What the kernels that go through a sequence's chunks share. Everything is transposed, so that a warp's 16 values of
// the state are the rows of its sums, and each product's result is the first operand of the next. Warps share only what
// they read.
namespace keel::kernels {

inline constexpr int scanWarps = 4;
inline constexpr int scanThreads = scanWarps * warpLanes;
inline constexpr int scanBlocksPerHead = headBlocks / scanWarps;
inline constexpr int packElements = 8;

struct Chunk {
    int first;
    int end;

    __device__ int tile() const { return static_cast<int>(static_cast<unsigned>(first) / tileRows); }

    __device__ bool has(int rowOfTile) const {
        return static_cast<unsigned>(tile() * tileRows + rowOfTile - first) < static_cast<unsigned>(end - first);
    }

    /// As blockOf, with zeros for the tile's other rows. Their factors are another chunk's, and may be NaN.
    template <class F, class Element>
    __device__ uint4 masked(int block, const Element& element) const {
        const auto maskAt = [&](int column) {
            const int row = block * blockSide + column + 2 * fragmentPair();
            return (has(row) ? 0xffffU : 0) | (has(row + 1) ? 0xffff0000U : 0);
        };
        const uint4 all = blockOf<F>(element);
        return {all.x & maskAt(0), all.y & maskAt(0), all.z & maskAt(8), all.w & maskAt(8)};
    }
};

struct ScanStage {
    alignas(16) UnitRows queries;
    UnitRows keys;
    TileFactors factors;

    /// Starts the copies. Rows outside the chunk arrive as zeros.
    __device__ void fetch(const DeltaNetProblem& p, const ChunkScratch& scratch, const Chunk& chunk, int head,
                          int keyHead) {
        constexpr int rowPacks = chunkedHeadSize / packElements;
        constexpr int factorPacks = sizeof(TileFactors) / sizeof(uint4);
        const std::int64_t index = ChunkScratch::unitIndex(p, chunk.tile(), keyHead);
        const uint4* const units = reinterpret_cast<const uint4*>(scratch.units + index) + threadIdx.x;
#pragma unroll
        for (int first = 0; first < tileRows; first += scanThreads / rowPacks) {
            const int row = first + static_cast<int>(threadIdx.x / rowPacks);
            const int column = static_cast<int>(threadIdx.x % rowPacks * packElements);
            copyToShared(&queries[row][column], units + first * rowPacks, chunk.has(row));
            copyToShared(&keys[row][column], units + (tileRows + first) * rowPacks, chunk.has(row));
        }
        const auto* const from =
            reinterpret_cast<const uint4*>(scratch.factors + (std::int64_t{chunk.tile()} * p.valueHeads + head));
#pragma unroll
        for (int first = 0; first < factorPacks; first += scanThreads) {
            const int pack = first + static_cast<int>(threadIdx.x);
            if (pack < factorPacks) copyToShared(reinterpret_cast<uint4*>(&factors) + pack, from + pack, true);
        }
    }
};

/// A warp's 16 values in each row of a matrix. A lane moves four neighbours at once, so the rows of the warp's blocks
/// are the values in another order, which valueOfRow gives.
struct WarpValues {
    using Fetched = uint2[2 * tileBlocks];

    uint2* own;       ///< The lane's four values in its first row.
    unsigned stride;  ///< Of eight rows.

    __device__ static int valueOfRow(int row) { return row % 8 / 2 * 4 + row / 8 * 2 + row % 2; }

    __device__ void fetch(const Chunk& chunk, Fetched& fetched) const {
#pragma unroll
        for (int i = 0; i < 2 * tileBlocks; ++i) {
            fetched[i] = chunk.has(i * 8 + fragmentRow()) ? __ldcg(at(chunk, i)) : uint2{};
        }
    }

    __device__ static void arrange(const Fetched& fetched, uint4 (&blocks)[tileBlocks]) {
#pragma unroll
        for (int i = 0; i < tileBlocks; ++i) {
            blocks[i] =
                transposed(uint4{fetched[2 * i].x, fetched[2 * i + 1].x, fetched[2 * i].y, fetched[2 * i + 1].y});
        }
    }

    __device__ void write(const Chunk& chunk, int block, const uint4& values) const {
        const uint4 rows = transposed(values);
        if (chunk.has(block * blockSide + fragmentRow())) *at(chunk, 2 * block) = {rows.x, rows.z};
        if (chunk.has(block * blockSide + 8 + fragmentRow())) *at(chunk, 2 * block + 1) = {rows.y, rows.w};
    }

private:
    __device__ uint2* at(const Chunk& chunk, int eighth) const {
        return own + std::uint64_t{stride} * static_cast<unsigned>(chunk.tile() * 2 * tileBlocks + eighth);
    }
};

/// A warp's values of a state, or of its gradient.
struct WarpState {
    BlockSums blocks[headBlocks] = {};

    __device__ void scale(float factor) {
#pragma unroll
        for (BlockSums& sums : blocks) {
#pragma unroll
            for (int i = 0; i < 8; ++i) sums[i] *= factor;
        }
    }

    /// Adds the products of these values and the vectors of the same rows.
    template <class F>
    __device__ void add(const uint4& values, const UnitRows& vectors, int block) {
#pragma unroll
        for (int keys = 0; keys < headBlocks; ++keys)
            blocks[keys].add<F>(values, loadSecond<true>(vectors, block, keys));
    }

    /// The values are in the order of WarpValues.
    template <class F>
    __device__ void record(TileRecord::Matrix& matrix, int valueBlock) const {
#pragma unroll
        for (int keys = 0; keys < headBlocks; ++keys) laneOf(matrix[valueBlock][keys]) = rounded<F>(blocks[keys]);
    }
};

/// The sequences that take chunks are dealt out in turn to teams of blocks.
struct ScanPlace {
    int team;
    int head;
    int part;
    int keyHead;

    __device__ explicit ScanPlace(const DeltaNetProblem& p)
        : team(static_cast<int>(blockIdx.x / scanBlocksPerHead / p.valueHeads)),
          head(static_cast<int>(blockIdx.x / scanBlocksPerHead % p.valueHeads)),
          part(static_cast<int>(blockIdx.x % scanBlocksPerHead)),
          keyHead(head / p.group()) {}

    static LaunchShape shapeFor(const DeltaNetProblem& p, std::size_t sharedBytes) {
        constexpr int mostTeams = 16;
        const int teams = std::min({p.sequences, p.rows / (p.mostRecurrentRows + 1), mostTeams});
        return {std::int64_t{teams} * p.valueHeads * scanBlocksPerHead, scanThreads, sharedBytes, true};
    }

    __device__ int valueBlock() const { return part * scanWarps + warpIndex(); }
    /// Of a matrix in which each head has `headWidth` columns, which end with its values.
    __device__ WarpValues valuesIn(const DeltaNetProblem& p, void* matrix, int headWidth = chunkedHeadSize) const {
        const int column = (head + 1) * headWidth - chunkedHeadSize + valueBlock() * blockSide;
        const int width = p.valueHeads * headWidth;
        return {static_cast<uint2*>(matrix) + (fragmentRow() * width + column) / 4 + fragmentPair(), 2U * width};
    }
    __device__ TileRecord& recordOf(const DeltaNetProblem& p, TileRecord* records, const Chunk& chunk) const {
        return records[std::int64_t{chunk.tile()} * p.valueHeads + head];
    }

    template <class Body>
    __device__ void forSequences(const DeltaNetProblem& p, const Body& body) const {
        int untilOwn = team;
        for (int first = 0; first < p.sequences; first += warpLanes) {
            const int asked = first + laneIndex();
            const bool isLong = asked < p.sequences && p.offsetOf(asked + 1) - p.offsetOf(asked) > p.mostRecurrentRows;
            for (unsigned left = __ballot_sync(wholeWarp, isLong); left != 0; left &= left - 1) {
                if (untilOwn-- > 0) continue;
                __syncthreads();  // The sequence before has finished with the stages.
                body(first + __ffs(static_cast<int>(left)) - 1);
                untilOwn = static_cast<int>(gridDim.x / scanBlocksPerHead / p.valueHeads) - 1;
            }
        }
    }
};

}  // namespace keel::kernels
