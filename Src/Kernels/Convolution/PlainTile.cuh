#pragma once

#include "Devices/Cuda/Elements.cuh"
#include "Kernels/Convolution/Convolution.h"

// A product in plain fp32, for operands that the tensor cores cannot take. Each thread has 4 x 4 of a square tile.
namespace keel::kernels::plain {

inline constexpr int threads = 256;
inline constexpr int share = 4;
inline constexpr int tileSide = 64;
inline constexpr int tileLines = tileSide / share;

/// [depth][side]. The padding spreads a column over the banks.
using Lines = float[tileLines][tileSide + share];

template <class T>
__device__ float windowElement(const ConvolutionProblem& p, const SlidingWindow::Corner& corner,
                               const SlidingWindow::Tap& tap) {
    return p.window.reaches(corner, tap) ? loadElement<T>(p.x, corner.index + tap.index) : 0;
}

/// Adds to a thread's sums, which start at this row and this column of the tile.
__device__ inline void multiplyLines(float (&sums)[share][share], const Lines& rows, int row, const Lines& columns,
                                     int column) {
#pragma unroll
    for (int line = 0; line < tileLines; ++line) {
        const Floats<share> left = loadPack<float, share>(rows[line], row);
        const Floats<share> right = loadPack<float, share>(columns[line], column);
#pragma unroll
        for (int i = 0; i < share * share; ++i)
            sums[i / share][i % share] = fmaf(left[i / share], right[i % share], sums[i / share][i % share]);
    }
}

}  // namespace keel::kernels::plain
