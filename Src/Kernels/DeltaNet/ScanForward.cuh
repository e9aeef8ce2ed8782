#pragma once

#include "Kernels/DeltaNet/Scan.cuh"

namespace keel::kernels {

/// The scale of a warp's values of S, U and O.
///
/// A row moves a column of S, along k alone, part of the way to v. So it adds at most the square of v to the column's
/// squared length, and no element of S or O exceeds that length, nor one of U the length plus v. The scale follows this
/// bound, which costs far less than searching S at each step would.
template <class F>
class StateScale {
public:
    __device__ float value() const { return scale_; }
    __device__ float inverse() const { return inverseOfScale(scale_); }

    __device__ void startFrom(WarpState& state) {
#pragma unroll
        for (const BlockSums& block : state.blocks) {
#pragma unroll
            for (int i = 0; i < 8; ++i) squares_ += block[i] * block[i];
        }
        squares_ = reduceLanes(squares_, Sum{});
        scale_ = scaleForSquares(squares_);
        state.scale(inverse());
    }

    /// Makes room for a chunk. Returns the factor that takes a number from the old scale to the new.
    __device__ float moveTo(const Chunk& chunk, const TileScales& scales) {
        const auto ofRow = [&](int row) { return chunk.has(row) ? scales.ofValues[row] : 0; };
        const float largest = scaledLimit * largestOfWarp(fmaxf(ofRow(laneIndex()), ofRow(laneIndex() + warpLanes)));
        const float added = largest * largest * static_cast<float>(chunk.end - chunk.first);
        const float decay = scales.sinceStart[(chunk.end - 1) % tileRows];
        const float old = scale_;
        scale_ = scaleForSquares(squares_ + added);
        squares_ = decay * decay * squares_ + added;
        return old * inverse();
    }

private:
    /// Halving the exponent is all of a root that a scale needs.
    __device__ static float scaleForSquares(float squares) {
        return scaleFor<F>(__uint_as_float((__float_as_uint(squares) + __float_as_uint(1.0F)) / 2));
    }

    float squares_ = 0;  ///< The bound on a column's.
    float scale_ = 1;
};

/// The sequential part of the chunked form, for one block's share of one head of one sequence.
template <class Products, class F>
class HeadScan {
public:
    __device__ HeadScan(const DeltaNetProblem& p, const ChunkRecords& records, const ScanPlace& place,
                        ScanStages& shared)
        : p_(p), records_(records), place_(place), shared_(shared), values_(place.valuesIn(p, p.y)) {}

    __device__ void run(int sequence) {
        const ChunkScratch scratch{p_};
        const int first = p_.offsetOf(sequence);
        const int end = p_.offsetOf(sequence + 1);
        const auto endAt = [&](int row) { return row < end ? scratch.chunkEnds[row] : row; };
        // Offsets that are out of order could mark the rows for another sequence.
        const auto chunkFrom = [&](int row, int marked) {
            return Chunk{row, min(max(marked, row + 1), min(end, row / tileRows * tileRows + tileRows))};
        };
        Chunk chunk = chunkFrom(first, endAt(first));
        int nextEnd = endAt(chunk.end);
        fetch(chunk, 0);
        if constexpr (!leavesRecords<F>) load(p_.loadOf(sequence));
        ScanStages::await<Products>();
        for (int turn = 0; chunk.first < end; turn ^= 1) {
            const Chunk next = chunkFrom(chunk.end, nextEnd);
            nextEnd = endAt(next.end);
            const std::int32_t slot = scratch.stores[chunk.end - 1];
            step(chunk, next, turn);
            if (!leavesRecords<F> && slot >= 0) store(slot, first, chunk.end);
            chunk = next;
        }
    }

private:
    static_assert(ChunkScratch::valuesOfScale == blockSide);
    static constexpr int history = maxDeltaTaps - 1;
    /// The blocks of a head share out the channels of its history.
    static constexpr int historyPacks = std::extent_v<decltype(ScanStages::loadedHistory), 1>;

    __device__ void fetch(const Chunk& chunk, int turn) {
        values_.fetch(chunk, fetched_);
        place_.fetch(p_, chunk, shared_, turn);
    }

    __device__ void step(const Chunk& chunk, const Chunk& next, int turn) {
        const ScanStages::Panels& panels = shared_.panels[turn];
        const TileScales& scales = shared_.scales[turn];
        uint4 state[headBlocks];
        const bool records = leavesRecords<F> && chunk.has(0);
        state_.round<F>(state, records ? &place_.recordOf(p_, records_.tiles, chunk).stateBefore : nullptr,
                        place_.valueBlock());
        BlockSums recalled[tileBlocks] = {};

        __syncthreads();
        Products::template start<F, Layout::Transposed>(recalled, state, panels.keys);

        const float rescale = scale_.moveTo(chunk, scales);
        uint4 errors[tileBlocks];
        WarpValues::arrange(fetched_, errors);
        if (next.first < next.end) fetch(next, turn ^ 1);

        Products::template await<0>(recalled);
        BlockSums read[tileBlocks] = {};
        Products::template start<F, Layout::Transposed>(read, state, panels.queries);
#pragma unroll
        for (int block = 0; block < tileBlocks; ++block) {
            const Floats<8> values = unpack<F>(errors[block]);
            const BlockSums ofValues = acrossBlock(scales.ofValues, block, scale_.inverse());
            const BlockSums since = acrossBlock(scales.sinceStart, block, rescale);
            errors[block] =
                chunk.masked<F>(block, [&](int i) { return ofValues[i] * values[i] - since[i] * recalled[block][i]; });
        }
        BlockSums sums[tileBlocks] = {};
        Products::template start<F, Layout::TransposedTriangle>(sums, errors, panels.solve);
        state_.scale(scales.sinceStart[(chunk.end - 1) % tileRows] * rescale);
        Products::template await<1>(read);
#pragma unroll
        for (int block = 0; block < tileBlocks; ++block)
            read[block].scale(acrossBlock(scales.sinceStart, block, rescale));

        Products::template await<0>(sums);
        uint4 changes[tileBlocks];
        uint4 lasting[tileBlocks];
#pragma unroll
        for (int block = 0; block < tileBlocks; ++block) {
            changes[block] = chunk.masked<F>(block, [&](int i) { return sums[block][i]; });
            const BlockSums until = acrossBlock(scales.untilEnd, block);
            lasting[block] = chunk.masked<F>(block, [&](int i) { return sums[block][i] * until[i]; });
        }
        Products::template start<F, Layout::TransposedTriangle>(read, changes, panels.scores);
        Products::template start<F, Layout::Plain>(state_.blocks, lasting, panels.keys);
        ScanStages::await<Products>();
        if (!leavesRecords<F> && laneIndex() == 0) {
            const int column = place_.head * chunkedHeadSize + place_.valueBlock() * blockSide;
            ChunkScratch{p_}.readScaleOf(p_, chunk.end, column) = scale_.value();
        }
        Products::template await<1>(read);
#pragma unroll
        for (int block = 0; block < tileBlocks; ++block) {
            values_.write(chunk, block, rounded<F>(read[block]));
            if constexpr (leavesRecords<F>) place_.valuesIn(p_, records_.changes).write(chunk, block, changes[block]);
        }
        Products::template await<0>(state_.blocks);
    }

    /// Calls body(two sums, where a slot has them).
    template <class Body>
    __device__ void forState(std::int32_t slot, const Body& body) {
        float* const own = p_.stateOf(slot, place_.head) + place_.valueBlock() * blockSide * chunkedHeadSize;
#pragma unroll
        for (int block = 0; block < headBlocks; ++block) {
#pragma unroll
            for (int i = 0; i < 8; i += 2) {
                const int value = WarpValues::valueOfRow(BlockSums::rowOf(i));
                float* const pair = own + value * chunkedHeadSize + block * blockSide + BlockSums::columnOf(i);
                body(state_.blocks[block][i], state_.blocks[block][i + 1], reinterpret_cast<float2*>(pair));
            }
        }
    }

    __device__ static int ownTap() { return static_cast<int>(threadIdx.x / historyPacks); }
    __device__ static int ownPack() { return static_cast<int>(threadIdx.x % historyPacks); }
    __device__ int ownChannel() const { return (place_.part * historyPacks + ownPack()) * packElements; }
    __device__ uint4& historyIn(std::int32_t slot) const {
        const std::int64_t index = p_.historyIndex(slot, place_.head) + ownTap() * p_.channels() + ownChannel();
        return static_cast<uint4*>(p_.histories)[index / packElements];
    }

    __device__ void load(std::int32_t slot) {
        if (slot >= 0) {
            forState(slot, [](float& first, float& second, const float2* stored) {
                const float2 pair = __ldcs(stored);
                first = pair.x;
                second = pair.y;
            });
            scale_.startFrom(state_);
        }
        if (ownTap() < history) shared_.loadedHistory[ownTap()][ownPack()] = slot >= 0 ? historyIn(slot) : uint4{};
    }

    /// Stores what follows from the sequence's rows from `first` to `end`.
    __device__ void store(std::int32_t slot, int first, int end) {
        forState(slot, [scale = scale_.value()](float first, float second, float2* stored) {
            __stcs(stored, float2{first * scale, second * scale});
        });
        if (ownTap() >= history) return;
        const int row = end - history + ownTap();
        uint4 inputs{};
        if (row < first) {
            inputs = shared_.loadedHistory[row - first + history][ownPack()];
        } else if (p_.isLive(row)) {
            const std::int64_t index = p_.inputIndex(row, p_.columnOf(place_.head, ownChannel()));
            inputs = static_cast<const uint4*>(p_.qkvz)[index / packElements];
        }
        historyIn(slot) = inputs;
    }

    const DeltaNetProblem& p_;
    const ChunkRecords records_;
    const ScanPlace place_;
    ScanStages& shared_;
    const WarpValues values_;
    WarpValues::Fetched fetched_;
    WarpState state_;  ///< Divided by its scale.
    StateScale<F> scale_;
};

}  // namespace keel::kernels
