// A transposition through shared memory, so that both reads and writes are coalesced. The output is seen as
// [outer, rows, between, columns], where the input is dense along the rows.

#include <algorithm>

#include "Pipeline/Kernels/Rearrange/Bits.h"
#include "Pipeline/Kernels/Rearrange/Pieces.cuh"

namespace keel::kernels {
namespace {

constexpr int side = 64;
constexpr int linesPerStep = pieceThreads / side;

template <class T>
__global__ __launch_bounds__(pieceThreads) void tilesKernel(PieceBatch batch) {
    __shared__ T tile[side][side + ceilDiv<int>(4, sizeof(T))];
    pdlWaitAndTrigger();
    const Piece piece = batch.pieces.of(blockIdx.x);
    const int block = blockIdx.x - piece.firstTask;
    const PieceAxis* axis = batch.axes + piece.firstAxis;
    const int columns = axis->extent;
    int between = 1;
    while ((++axis)->stride != 1) between *= axis->extent;
    const int rows = axis->extent;

    const unsigned across = ceilDiv(columns, side);
    const unsigned down = ceilDiv(rows, side);
    const int left = block % across * side;
    const int top = block / across % down * side;
    const unsigned plane = block / across / down;
    const int corner = ((plane / between * rows + top) * between + plane % between) * columns + left;
    Cursor cursor{batch, piece};
    cursor.moveTo(corner);

    const int along = threadIdx.x % side;
    const int firstLine = threadIdx.x / side;
    const T* const from = static_cast<const T*>(piece.from) + cursor.offset + along;
#pragma unroll
    for (int step = 0; step < side / linesPerStep; ++step) {
        const int line = firstLine + step * linesPerStep;
        if (top + along < rows && left + line < columns) tile[line][along] = __ldg(from + line * cursor.stride());
    }
    __syncthreads();
    T* const to = static_cast<T*>(piece.to) + corner + along;
#pragma unroll
    for (int step = 0; step < side / linesPerStep; ++step) {
        const int line = firstLine + step * linesPerStep;
        if (top + line < rows && left + along < columns) to[line * between * columns] = tile[along][line];
    }
}

/// The extent of the axis that the input is dense along, or zero if that is the output's last or there is none.
std::int64_t rowsOf(const Window& piece) {
    const auto outer = std::span{piece.axes}.first(piece.rank - 1);
    const auto dense = std::ranges::find(outer, 1, &Window::Axis::stride);
    return dense == outer.end() ? 0 : dense->extent;
}

}  // namespace

bool suitsTiles(const Window& piece, const ElementRule& rule) {
    return rule.keepsBits() && std::min(rowsOf(piece), piece.axes[piece.rank - 1].extent) >= side / 4 &&
           piece.isInside();
}

void launchTiles(const CudaQueue& queue, Scratchpad& scratchpad, const RearrangeProblem& problem,
                 std::span<const Window> pieces) {
    PieceKernel kernel = nullptr;
    withBitsOf(problem.rule.to, [&]<class Bits>(Bits) { kernel = tilesKernel<Bits>; });
    launchPieces(queue, scratchpad, problem, pieces, kernel, [](const Window& piece) {
        const std::int64_t rows = rowsOf(piece);
        const std::int64_t columns = piece.axes[piece.rank - 1].extent;
        return piece.elements() / rows / columns * ceilDiv(rows, side) * ceilDiv(columns, side);
    });
}

}  // namespace keel::kernels
