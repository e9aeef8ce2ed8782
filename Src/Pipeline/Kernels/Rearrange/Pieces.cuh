#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "Devices/Cuda/Launch.cuh"
#include "Kernels/Reciprocal.h"
#include "Pipeline/Kernels/Batch/Tasks.h"
#include "Pipeline/Kernels/Rearrange/Rearrange.h"

// Windows as kernels see them. A piece is small enough for its output to be indexed in 32 bits.
namespace keel::kernels {

inline constexpr int pieceThreads = 256;

struct alignas(16) PieceAxis {
    std::int64_t stride;
    int extent;
    int lead;
    int count;
    int channelStep;
    Reciprocal reciprocal;

    explicit PieceAxis(const Window::Axis& axis)
        : stride(axis.stride),
          extent(static_cast<int>(axis.extent)),
          lead(static_cast<int>(axis.lead)),
          count(static_cast<int>(axis.count)),
          channelStep(static_cast<int>(axis.channelStep)),
          reciprocal(axis.extent) {}

    __device__ bool holds(int place) const {
        return static_cast<unsigned>(place - lead) < static_cast<unsigned>(count);
    }
};

struct alignas(16) Piece {
    std::int64_t firstTask;
    const void* from;
    void* to;
    std::int64_t firstChannel;
    std::int64_t firstAxis;  ///< There are at least two, innermost first.
    int rank;
    int elements;
};

struct PieceBatch {
    ElementRule rule;
    TaskOwners<Piece> pieces;
    const PieceAxis* axes;
    const Channel* channels;
};

/// Walks a piece's output, and knows where each element comes from.
class Cursor {
public:
    __device__ Cursor(const PieceBatch& batch, const Piece& piece)
        : axes_(batch.axes + piece.firstAxis), rank_(piece.rank), columns_(axes_[0]), rows_(axes_[1]) {}

    __device__ void moveTo(int index) {
        offset = 0;
        channel = 0;
        column_ = peel(columns_, index);
        row_ = peel(rows_, index);
        isPlaneInside_ = true;
#pragma unroll 1
        for (int axis = 2; axis < rank_; ++axis) {
            const PieceAxis along = axes_[axis];
            isPlaneInside_ &= along.holds(peel(along, index));
        }
    }

    /// Moves on by one, to this index.
    __device__ void stepTo(int index) {
        offset += columns_.stride;
        channel += columns_.channelStep;
        if (++column_ < columns_.extent) return;
        column_ = 0;
        offset += rows_.stride - columns_.extent * columns_.stride;
        channel += rows_.channelStep - columns_.extent * columns_.channelStep;
        if (++row_ == rows_.extent) moveTo(index);
    }

    __device__ bool isInside() const { return isPlaneInside_ && rows_.holds(row_) && columns_.holds(column_); }
    /// Whether this many elements are all inside and evenly spaced, and if that matters, of one channel.
    __device__ bool startsRun(int length, bool needsOneChannel) const {
        const int last = column_ + length - 1;
        if (!isInside()) return false;
        if (columns_.holds(last)) return !needsOneChannel || columns_.channelStep == 0;
        // It may go on through rows that are back to back, as pixels are whose channels have their own fills.
        return !needsOneChannel && columns_.count == columns_.extent &&
               rows_.stride == columns_.extent * columns_.stride &&
               rows_.holds(row_ + columns_.reciprocal.quotientOf(last));
    }
    /// Whether this many elements are all outside, in one row, and of one channel.
    __device__ bool startsGap(int length) const {
        const int end = column_ + length;
        const bool isBeside = end <= columns_.lead || column_ >= columns_.lead + columns_.count;
        return end <= columns_.extent && columns_.channelStep == 0 &&
               (isBeside || !isPlaneInside_ || !rows_.holds(row_));
    }
    __device__ std::int64_t stride() const { return columns_.stride; }

    std::int64_t offset;
    int channel;

private:
    /// Takes the innermost place off the index.
    __device__ int peel(const PieceAxis& axis, int& index) {
        const int rest = axis.reciprocal.quotientOf(index);
        const int place = index - rest * axis.extent;
        index = rest;
        offset += (place - axis.lead) * axis.stride;
        channel += place * axis.channelStep;
        return place;
    }

    const PieceAxis* axes_;
    int rank_;
    PieceAxis columns_;
    PieceAxis rows_;
    int column_;
    int row_;
    bool isPlaneInside_;
};

using PieceKernel = void (*)(PieceBatch);

template <class BlocksOf>
void launchPieces(const CudaQueue& queue, Scratchpad& scratchpad, const RearrangeProblem& problem,
                  std::span<const Window> windows, PieceKernel kernel, const BlocksOf& blocksOf) {
    if (windows.empty()) return;
    std::vector<Piece> pieces;
    std::vector<PieceAxis> axes;
    std::int64_t blocks = 0;
    for (const Window& window : windows) {
        const int rank = std::max(window.rank, 2);
        const auto offset = window.origin * static_cast<std::int64_t>(sizeOf(problem.rule.from));
        pieces.push_back({blocks, static_cast<const std::byte*>(window.from) + offset, window.to, window.firstChannel,
                          std::ssize(axes), rank, static_cast<int>(window.elements())});
        for (int i = 1; i <= rank; ++i)
            axes.emplace_back(i <= window.rank ? window.axes[window.rank - i] : Window::Axis{});
        blocks += blocksOf(window);
    }
    const auto [piecesOnGpu, axesOnGpu, channels] = scratchpad.toContiguousGpu(pieces, axes, problem.channels);
    launchKernel(queue, kernel, {blocks, pieceThreads},
                 PieceBatch{problem.rule, {piecesOnGpu, static_cast<int>(pieces.size())}, axesOnGpu, channels});
}

/// Whether the piece only moves elements, and its input and output run along two different long axes.
bool suitsTiles(const Window& piece, const ElementRule& rule);
void launchTiles(const CudaQueue& queue, Scratchpad& scratchpad, const RearrangeProblem& problem,
                 std::span<const Window> pieces);

}  // namespace keel::kernels
