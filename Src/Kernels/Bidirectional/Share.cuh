#pragma once

#include <algorithm>

#include "Devices/Cuda/Elements.cuh"
#include "Kernels/Bidirectional/Bidirectional.h"
#include "Kernels/Cuda/Reduce.cuh"

namespace keel::kernels::bidirectional {

using Problem = BidirectionalProblem;

/// These two take 16-bit heads at aligned addresses, and return false if they leave the problem to another kernel.
bool launchOnWarps(const CudaQueue& queue, const Problem& problem);
bool launchOnWarpgroups(const CudaQueue& queue, const Problem& problem);

/// Offsets are bounded by the rows, so that bad ones cause no access out of bounds.
__device__ inline unsigned offsetOf(const Problem& p, unsigned sequence) {
    const auto* const offsets = reinterpret_cast<const unsigned*>(p.offsets);
    return min(__ldg(offsets + min(sequence, p.sequences)), static_cast<unsigned>(p.rows));
}

__device__ inline unsigned liveRows(const Problem& p) {
    return offsetOf(p, p.sequences);
}

/// The whole grid zeroes the padding rows of a matrix, N elements at a time.
template <class T, int N>
__device__ void zeroPadding(const Problem& p, void* matrix, std::int64_t width) {
    const std::int64_t step = std::int64_t{gridDim.x} * blockDim.x * N;
#pragma unroll 1
    for (std::int64_t i = liveRows(p) * width + gridThread() * N; i < p.rows * width; i += step) {
        storePack<T, N>(matrix, i, {});
    }
}

template <class T, int N>
__device__ void zeroPadding(const Problem& p) {
    zeroPadding<T, N>(p, p.y, p.yWidth());
}

__device__ inline int headOfBlock(const Problem& p) {
    return static_cast<int>(blockIdx.x % p.heads);
}

/// The shares of each head in a grid of up to this many blocks. Shares smaller than a tile spread short sequences out,
/// and cost long ones only a few blocks that end at once.
inline std::int64_t sharesFor(const Problem& p, int blocks) {
    constexpr int smallestShare = 32;
    return std::clamp<std::int64_t>(blocks / p.heads, 1, ceilDiv(p.rows, smallestShare));
}

/// Some rows of a sequence.
struct KeyRange {
    int first;
    int count;
};

/// A block's work. Each sequence is cut into tiles of queries from its start. The live rows are split evenly into as
/// many shares as the grid has blocks for each head, and a block takes the tiles that begin in its share. So the grid
/// does not depend on the number of sequences or their lengths. Whole warps must make the calls.
class Share {
public:
    __device__ Share(const Problem& p, int tileRows) : p_(p), tileRows_(tileRows) {
        const unsigned rows = ceilDiv(liveRows(p), gridDim.x / p.heads);
        row_ = blockIdx.x / p.heads * rows;
        stop_ = min(row_ + rows, liveRows(p));
        if (isDone()) return;
        enter(sequenceOf(row_));
        moveTo(begin_ + roundUp(row_ - begin_, tileRows));
    }

    __device__ bool isDone() const { return row_ >= stop_; }
    __device__ void advance() { moveTo(row_ + tileRows_); }

    // The present tile, and its sequence.
    __device__ int firstQuery() const { return static_cast<int>(row_); }
    __device__ int queries() const { return min(tileRows_, static_cast<int>(end_ - row_)); }
    __device__ int firstKey() const { return static_cast<int>(begin_); }
    __device__ int keys() const { return static_cast<int>(end_ - begin_); }
    /// Those of its keys that any of the tile's queries reaches.
    __device__ KeyRange keysInReach() const {
        const int before = min(p_.keysBefore, static_cast<int>(row_ - begin_));
        const int after = min(p_.keysAfter, static_cast<int>(end_ - row_) - queries());
        return {firstQuery() - before, before + queries() + after};
    }

private:
    /// A search that splits what is left among the lanes.
    __device__ unsigned sequenceOf(unsigned row) const {
        unsigned first = 0;
        for (unsigned span = p_.sequences; span > 1;) {
            span = ceilDiv(span, warpLanes);
            first += span * __popc(__ballot_sync(wholeWarp, offsetOf(p_, first + (laneIndex() + 1) * span) <= row));
        }
        return first;
    }

    /// The walk goes forwards even if the offsets do not.
    __device__ void enter(unsigned sequence) {
        sequence_ = sequence;
        begin_ = min(offsetOf(p_, sequence), row_);
        end_ = max(offsetOf(p_, sequence + 1), row_ + 1);
    }

    __device__ void moveTo(unsigned row) {
        row_ = min(row, end_);
        if (row_ < end_ || isDone()) return;
        begin_ = row_;
        end_ = offsetOf(p_, ++sequence_ + 1);
        if (end_ <= row_) enter(sequenceOf(row_));  // Skips any number of empty sequences.
    }

    const Problem& p_;
    const int tileRows_;
    unsigned row_;
    unsigned stop_;
    unsigned sequence_ = 0;
    unsigned begin_ = 0;
    unsigned end_ = 0;
};

}  // namespace keel::kernels::bidirectional
