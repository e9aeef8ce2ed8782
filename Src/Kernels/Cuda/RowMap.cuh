#pragma once

#include <cstdint>

#include "Kernels/Cuda/TensorMap.cuh"

// TMA copies of rows of packed sequences, which fill up with zeros where a sequence ends.
namespace keel::kernels {

inline constexpr int rowsInBox = 64;
inline constexpr int tokensBeforeEnd = 1 << 30;

/// A 16-bit matrix as [end][token][element], where the last token before end e is row e - 1. A box that begins n tokens
/// from the last reads the n rows before its end and fills up with zeros, which keeps the next sequence out.
///
/// That puts the first token far ahead of the matrix, but the TMA faults unless a map's own address is mapped. So an
/// outer axis steps back to there: its stride, times the one place that is used, wraps around 2^64.
inline CUtensorMap mapRows(const void* matrix, std::int64_t rows, int width) {
    constexpr std::int64_t wrapping = std::int64_t{1} << 34;
    return mapPanels<3>(
        matrix, width,
        {{tokensBeforeEnd, width, rowsInBox}, {rows + 1, width, 1}, {tokensBeforeEnd + 1, wrapping - width, 1}});
}

/// Starts a copy of the box that begins here, in a sequence that has this many rows left, or none.
__device__ inline void copyRows(void* to, const CUtensorMap& from, int column, int firstRow, int rowsLeft,
                                Barrier& arrived) {
    const int rows = min(max(rowsLeft, 0), rowsInBox);
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], "
        "[%6];" ::"r"(sharedAddress(to)),
        "l"(&from), "r"(column), "r"(tokensBeforeEnd - rows), "r"(firstRow + rows), "r"(tokensBeforeEnd),
        "r"(sharedAddress(&arrived))
        : "memory");
}

}  // namespace keel::kernels
