#pragma once

#include <algorithm>
#include <cstdint>

#include "Kernels/Cuda/Hopper.cuh"
#include "Kernels/DeltaNet/Blocks.cuh"

// What the kernels that go through a sequence's chunks share. Everything is transposed, so that a block's 64 values of
// the state are the rows of its sums, and each product's result is the first operand of the next.
//
// A `Products` says how to multiply: start<F, Layout>(sums, blocks, panels) adds blocks * panels to the sums, and may
// return at once; await<Later>(sums) waits for it, when that many more have been started; and share() comes between
// copies to the panels and the barrier after them.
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

/// Whether a product's second operand is transposed, and whether it is stored as a lower triangle.
enum class Layout : std::uint8_t { Plain, Transposed, Triangle, TransposedTriangle };

template <Layout Of>
inline constexpr bool isTransposed = Of == Layout::Transposed || Of == Layout::TransposedTriangle;

using TilePanel = Panel<std::uint16_t, tileRows>;

/// Where the pack from this column on is, in a run of swizzled panels.
template <class Panels>
__device__ auto* packIn(Panels* panels, int row, int column) {
    return &panels[column / panelWidth].rows[row][(column % panelWidth) ^ (row % 8 * packElements)];
}

/// Room for the factors of two chunks.
struct ScanStages {
    struct Panels {
        TilePanel queries[2];
        TilePanel keys[2];
        TilePanel solve[1];
        TilePanel scores[1];
    };

    Panels panels[2];
    TileScales scales[2];
    uint4 loadedHistory[maxDeltaTaps - 1][3 * chunkedHeadSize / packElements / scanBlocksPerHead];

    /// Nothing else writes above the diagonals.
    __device__ void clearTriangles() {
        for (Panels& stage : panels) {
            for (int i = threadIdx.x; i < 2 * sizeof(TilePanel) / sizeof(uint4); i += scanThreads) {
                reinterpret_cast<uint4*>(stage.solve)[i] = {};
            }
        }
    }

    /// Starts the copies. Rows outside the chunk arrive as zeros.
    __device__ void fetch(int turn, const uint4* units, const TileFactors& factors, const Chunk& chunk) {
        constexpr int rowPacks = chunkedHeadSize / packElements;
        Panels& to = panels[turn];
#pragma unroll
        for (int first = 0; first < tileRows; first += scanThreads / rowPacks) {
            const int row = static_cast<int>(threadIdx.x / rowPacks);
            const int column = static_cast<int>(threadIdx.x % rowPacks * packElements);
            const uint4* const from = units + threadIdx.x + first * rowPacks;
            copyToShared(packIn(to.queries, row, column) + first * panelWidth, from, chunk.has(first + row));
            copyToShared(packIn(to.keys, row, column) + first * panelWidth, from + tileRows * rowPacks,
                         chunk.has(first + row));
        }
        // A warp copies every other block of one triangle.
        const bool isScores = warpIndex() % 2 != 0;
        const auto* const from =
            reinterpret_cast<const uint4*>(isScores ? factors.scores : factors.solve) + laneIndex();
#pragma unroll
        for (int down = 0; down < tileBlocks; ++down) {
#pragma unroll
            for (int across = 0; across <= down; ++across) {
                const int block = TileFactors::blockAt(down, across);
                if (block % 2 != warpIndex() / 2) continue;
                copyToShared(packIn(isScores ? to.scores : to.solve, laneIndex() % 16,
                                    across * blockSide + laneIndex() / 16 * 8) +
                                 down * blockSide * panelWidth,
                             from + block * warpLanes, true);
            }
        }
        if (threadIdx.x < sizeof(TileScales) / sizeof(uint4)) {
            copyToShared(reinterpret_cast<uint4*>(&scales[turn]) + threadIdx.x,
                         reinterpret_cast<const uint4*>(&factors.scales) + threadIdx.x, true);
        }
    }

    /// For this thread's copies. It comes ahead of a step's stores, which its fence would wait for.
    template <class Products>
    __device__ static void await() {
        asm volatile("cp.async.wait_all;" ::: "memory");
        Products::share();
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

    /// As first operands. The record, if any, has the values in the order of WarpValues.
    template <class F>
    __device__ void round(uint4 (&to)[headBlocks], TileRecord::Matrix* record, int valueBlock) const {
#pragma unroll
        for (int keys = 0; keys < headBlocks; ++keys) {
            to[keys] = rounded<F>(blocks[keys]);
            if (record != nullptr) laneOf((*record)[valueBlock][keys]) = to[keys];
        }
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

    static LaunchShape shapeFor(const DeltaNetProblem& p) {
        constexpr int mostTeams = 16;
        const int teams = std::min({p.sequences, p.rows / (p.mostRecurrentRows + 1), mostTeams});
        return {std::int64_t{teams} * p.valueHeads * scanBlocksPerHead, scanThreads, sizeof(ScanStages), true};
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

    __device__ void fetch(const DeltaNetProblem& p, const Chunk& chunk, ScanStages& stages, int turn) const {
        const ChunkScratch scratch{p};
        const std::uint16_t* const units = scratch.units + ChunkScratch::unitIndex(p, chunk.tile(), keyHead);
        stages.fetch(turn, reinterpret_cast<const uint4*>(units),
                     scratch.factors[std::int64_t{chunk.tile()} * p.valueHeads + head], chunk);
    }

    /// All of a kernel: it calls body(sequence, stages) for each of the block's sequences.
    template <class Body>
    __device__ void forSequences(const DeltaNetProblem& p, const Body& body) const {
        extern __shared__ __align__(1024) uint4 memory[];
        ScanStages& stages = *reinterpret_cast<ScanStages*>(memory);
        stages.clearTriangles();
        pdlWaitAndTrigger();
        int untilOwn = team;
        for (int first = 0; first < p.sequences; first += warpLanes) {
            const int asked = first + laneIndex();
            const bool isLong = asked < p.sequences && p.offsetOf(asked + 1) - p.offsetOf(asked) > p.mostRecurrentRows;
            for (unsigned left = __ballot_sync(wholeWarp, isLong); left != 0; left &= left - 1) {
                if (untilOwn-- > 0) continue;
                __syncthreads();  // The sequence before has finished with the stages.
                body(first + __ffs(static_cast<int>(left)) - 1, stages);
                untilOwn = static_cast<int>(gridDim.x / scanBlocksPerHead / p.valueHeads) - 1;
            }
        }
    }
};

}  // namespace keel::kernels
