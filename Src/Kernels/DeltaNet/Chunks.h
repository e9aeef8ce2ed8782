#pragma once

#include <cstddef>
#include <cstdint>

#include "Kernels/DeltaNet/DeltaNet.h"

// The chunked form of the delta rule, which CUDA takes for prompts. With g the sum of the log decays since a chunk
// began, and D[i][j] = exp(g[i] - g[j]) for j <= i, the rows of a chunk do this to S together:
//
//     solve  = inverse(I + below the diagonal(strength * D * K.K)) * strength
//     scores = D * Q.K
//     U = solve (V - exp(g) * K S)
//     O = exp(g) * Q S + scores U
//     S = exp(g[last]) * S + K (exp(g[last] - g) * U)
//
// The packed rows are cut into tiles of 64, whatever sequences they hold. A chunk is the rows of a tile up to the end
// of a sequence or a store, and D is zero between chunks. So the memory and the first kernel's grid depend on the rows
// alone, however many sequences and stores there are.
//
// The factors are fp16 for bf16 too: sums of 64 terms of U, which cancel where keys are alike, need the three more
// bits. All but V, S, U and O are at most one. The rule is linear in those four, so they are held divided by scales
// that keep them in range. The scales are powers of two, and cost no rounding.
namespace keel::kernels {

inline constexpr int tileRows = 64;
/// A longer sequence is faster in chunks, unless most of its rows store.
inline constexpr int shortSequenceRows = 16;
inline constexpr int chunkedHeadSize = 128;
inline constexpr int mostChunkedGroup = 8;

inline bool hasChunkedSizes(const DeltaNetProblem& p) {
    return p.keySize == chunkedHeadSize && p.valueSize == chunkedHeadSize && p.taps == maxDeltaTaps &&
           p.group() <= mostChunkedGroup;
}

/// A number for each row.
struct TileScales {
    alignas(16) float sinceStart[tileRows];  ///< exp(g)
    float untilEnd[tileRows];                ///< exp(g[last] - g)
    float ofValues[tileRows];                ///< What V is divided by.
};

/// What the sequential kernels need of one value head in one tile.
struct TileFactors {
    /// The 16 x 16 blocks of a lower triangle, row by row. Each is four matrices of 8 x 8, down and then across.
    using Triangle = std::uint32_t[10][4][32];

    Triangle solve;
    Triangle scores;
    TileScales scales;

    KEEL_HOST_DEVICE static constexpr int blockAt(int row, int column) { return row * (row + 1) / 2 + column; }
};

/// The parts of a problem's scratch.
struct ChunkScratch {
    static constexpr std::int32_t paddingRow = -1;
    static constexpr std::int32_t recurrentRow = 0;
    static constexpr int valuesOfScale = 16;
    static constexpr int scalesOfHead = chunkedHeadSize / valuesOfScale;

    TileFactors* factors;  ///< [tiles, valueHeads]
    std::uint16_t* units;  ///< [tiles, keyHeads, q or k, tileRows, keySize]
    /// [tiles * tileRows]: the row after each row's chunk, or one of the two marks above.
    std::int32_t* chunkEnds;
    std::int32_t* stores;  ///< [tiles * tileRows]: each row's storeOf, so that one load gives it.
    float* readScales;     ///< [tiles * tileRows, valueHeads, scalesOfHead]: a chunk's last row has those of its O.

    KEEL_HOST_DEVICE static std::int64_t tilesOf(const DeltaNetProblem& p) {
        return (std::int64_t{p.rows} + tileRows - 1) / tileRows;
    }
    KEEL_HOST_DEVICE static std::int64_t unitIndex(const DeltaNetProblem& p, std::int64_t tile, int keyHead) {
        return (tile * p.keyHeads + keyHead) * 2 * tileRows * chunkedHeadSize;
    }
    /// For the chunk that ends before this row, and a column of y.
    KEEL_HOST_DEVICE float& readScaleOf(const DeltaNetProblem& p, int chunkEnd, int column) const {
        return readScales[std::int64_t{chunkEnd - 1} * p.valueHeads * scalesOfHead + column / valuesOfScale];
    }

    static std::int64_t bytesFor(const DeltaNetProblem& p) {
        const auto ofTile = p.valueHeads * sizeof(TileFactors) + unitIndex(p, 1, 0) * sizeof(std::uint16_t) +
                            (sizeof(std::int32_t) * 2 + sizeof(float) * p.valueHeads * scalesOfHead) * tileRows;
        return tilesOf(p) * static_cast<std::int64_t>(ofTile);
    }

    KEEL_HOST_DEVICE explicit ChunkScratch(const DeltaNetProblem& p)
        : factors(static_cast<TileFactors*>(p.chunks)),
          units(reinterpret_cast<std::uint16_t*>(factors + tilesOf(p) * p.valueHeads)),
          chunkEnds(reinterpret_cast<std::int32_t*>(units + unitIndex(p, tilesOf(p), 0))),
          stores(chunkEnds + tilesOf(p) * tileRows),
          readScales(reinterpret_cast<float*>(stores + tilesOf(p) * tileRows)) {}
};

/// What the gradient needs of one value head in one tile.
struct TileRecord {
    /// The transposes of S's blocks, by value and then by key, each as the four registers of each lane.
    using Matrix = std::uint32_t[8][8][32][4];

    alignas(16) Matrix stateBefore;
    Matrix gradientAfter;       ///< Of S after the tile's last row, from later rows.
    float decaySums[tileRows];  ///< g, in base two.
    float strengths[tileRows];
    float overLengths[2][tileRows];  ///< Of q and of k. Only the first head of a group has them.
};

/// Given these, the two kernels leave records, and work in bf16, which has the range that gradients need.
struct ChunkRecords {
    TileRecord* tiles = nullptr;  ///< [tiles, valueHeads]
    void* changes = nullptr;      ///< U, shaped like y.
};

/// The sequences that take no chunks, from start to finish.
void runRecurrence(const CudaQueue& queue, const DeltaNetProblem& problem);
/// Leaves the factors in the scratch, and V in y, in their type and scaled.
void prepareChunks(const CudaQueue& queue, const DeltaNetProblem& problem, const ChunkRecords& records = {});

/// Goes through each sequence's chunks. Forwards it replaces V with O, and makes the stores. Backwards, y holds dO.
struct ScanProblem {
    DeltaNetProblem p;
    ChunkRecords records;
    void* dChannels = nullptr;  ///< Given only to go backwards. It receives dV.
};

void scanChunks(const CudaQueue& queue, const ScanProblem& problem);
void scanOnWarpgroups(const CudaQueue& queue, const ScanProblem& problem);

}  // namespace keel::kernels
