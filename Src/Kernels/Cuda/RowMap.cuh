#pragma once

#include <algorithm>
#include <cstdint>

#include "Kernels/Cuda/TensorMap.cuh"

// TMA copies of rows of packed sequences, which fill up with zeros where a sequence ends.
namespace keel::kernels {

inline constexpr int rowsInBox = 64;

/// A 16-bit matrix as [start][token][element], where token t from start s is row s + t. A box that begins n tokens from
/// the last reads n rows and fills up with zeros, which keeps the next sequence out.
///
/// No start lies before the matrix, so a box that ends within its first 63 rows needs a map with only that many tokens.
struct RowMap {
    CUtensorMap byTokens[rowsInBox];

    __device__ static int tokensUpTo(int endRow) { return min(max(endRow, 1), rowsInBox); }
    __device__ const CUtensorMap& upTo(int endRow) const { return byTokens[tokensUpTo(endRow) - 1]; }
};

inline RowMap mapRows(const void* matrix, std::int64_t rows, int width) {
    RowMap map;
    for (int tokens = 1; tokens <= rowsInBox; ++tokens) {
        const std::int64_t starts = std::max<std::int64_t>(rows - tokens + 1, 1);
        map.byTokens[tokens - 1] = mapPanels(matrix, width, {tokens, width, rowsInBox}, {starts, width, 1});
    }
    return map;
}

/// Starts a copy of the box that begins here, in a sequence that has this many rows left, or none.
__device__ inline void copyRows(void* to, const RowMap& from, int column, int firstRow, int rowsLeft,
                                Barrier& arrived) {
    const int rows = min(max(rowsLeft, 0), rowsInBox);
    const int skipped = RowMap::tokensUpTo(firstRow + rows) - rows;
    copyBox(to, from.upTo(firstRow + rows), {column, skipped, firstRow - skipped}, arrived);
}

}  // namespace keel::kernels
