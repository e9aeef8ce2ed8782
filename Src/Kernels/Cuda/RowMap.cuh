#pragma once

#include <algorithm>
#include <cstdint>

#include "Kernels/Cuda/TensorMap.cuh"

// TMA copies of rows of packed sequences, which fill up with zeros where a sequence ends.
namespace keel::kernels {

inline constexpr int rowsInBox = 64;

/// A 16-bit matrix as [start][token][element], where token t from start s is row s + t, and a box has all the tokens.
/// One that begins n tokens from the last reads n rows and fills up with zeros, which keeps the next sequence out.
///
/// No start lies before the matrix, so a sequence that ends in its first 63 rows is put together from smaller boxes.
struct RowMap {
    static constexpr int rowsInPiece = 8;

    CUtensorMap boxes;
    CUtensorMap pieces;
    CUtensorMap singleRows;
};

inline RowMap mapRows(const void* matrix, std::int64_t rows, int width) {
    const auto mapRuns = [&](int tokens) {
        return mapPanels(matrix, width, {tokens, width, tokens},
                         {std::max<std::int64_t>(rows - tokens + 1, 1), width, 1});
    };
    return {mapRuns(rowsInBox), mapRuns(RowMap::rowsInPiece), mapRuns(1)};
}

/// Starts a copy of the box that begins here, in a sequence that has this many rows left, or none.
__device__ inline void copyRows(void* to, const RowMap& from, int column, int firstRow, int rowsLeft,
                                Barrier& arrived) {
    const int zeros = rowsInBox - min(max(rowsLeft, 0), rowsInBox);
    if (firstRow >= zeros || zeros == rowsInBox) [[likely]]
        return copyBox(to, from.boxes, {column, zeros, firstRow - zeros}, arrived);
#pragma unroll 1
    for (int row = 0; row < rowsInBox;) {
        const bool isCut = static_cast<unsigned>(row ^ rowsLeft) < RowMap::rowsInPiece;
        copyBox(static_cast<std::uint16_t*>(to) + row * panelWidth, isCut ? from.singleRows : from.pieces,
                {column, row < rowsLeft ? 0 : RowMap::rowsInPiece, firstRow + row}, arrived);
        row += isCut ? 1 : RowMap::rowsInPiece;
    }
}

}  // namespace keel::kernels
