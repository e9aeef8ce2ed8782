#include <algorithm>

#include "Devices/Cuda/Elements.cuh"
#include "Devices/Cuda/Launch.cuh"
#include "Kernels/Copy/Copy.h"
#include "Kernels/Cuda/GridWalk.cuh"

namespace keel::kernels {
namespace {

constexpr int threads = 256;
constexpr int side = Transposition::side;

/// Narrow units need several loads in flight to keep memory busy.
template <class Unit>
constexpr int unitsPerThread = sizeof(Unit) == 16 ? 2 : 4;

template <class Unit>
__global__ __launch_bounds__(threads) void copyKernel(const __grid_constant__ GridWalk<2> walk, const Unit* from,
                                                      Unit* to) {
    pdlWaitAndTrigger();
    const int first = blockIdx.x * unitsPerThread<Unit> * threads + threadIdx.x;
    Offsets<2> at[unitsPerThread<Unit>];
    Unit units[unitsPerThread<Unit>];
#pragma unroll
    for (int i = 0; i < unitsPerThread<Unit>; ++i) at[i] = walk[min(first + i * threads, walk.steps() - 1)];
#pragma unroll
    for (int i = 0; i < unitsPerThread<Unit>; ++i) units[i] = from[at[i][0]];
#pragma unroll
    for (int i = 0; i < unitsPerThread<Unit>; ++i) {
        if (first + i * threads < walk.steps()) to[at[i][1]] = units[i];
    }
}

struct Matrices {
    std::int64_t rows;
    std::int64_t columns;
    std::int64_t fromStride;
    std::int64_t toStride;
};

template <class Unit>
__global__ __launch_bounds__(threads) void transposeKernel(const __grid_constant__ GridWalk<4> tiles, Matrices m,
                                                           const Unit* from, Unit* to) {
    constexpr int linesAtOnce = threads / side;
    constexpr int steps = side / linesAtOnce;
    __shared__ Unit tile[side][side + 4 / sizeof(Unit)];  // One more bank, so that a column has no conflicts.
    pdlWaitAndTrigger();
    const Offsets<4> at = tiles[blockIdx.x];
    const auto rows = static_cast<int>(min(m.rows - at[2], std::int64_t{side}));
    const auto columns = static_cast<int>(min(m.columns - at[3], std::int64_t{side}));
    const int along = threadIdx.x % side;
    const int line = threadIdx.x / side;

    from += at[0] + line * m.fromStride + along;
    Unit units[steps];
#pragma unroll
    for (int i = 0; i < steps; ++i) {
        units[i] = along < rows && line + i * linesAtOnce < columns ? from[i * linesAtOnce * m.fromStride] : Unit{};
    }
#pragma unroll
    for (int i = 0; i < steps; ++i) tile[line + i * linesAtOnce][along] = units[i];
    __syncthreads();
    to += at[1] + line * m.toStride + along;
#pragma unroll
    for (int i = 0; i < steps; ++i) {
        const int row = line + i * linesAtOnce;
        if (along < columns && row < rows) to[i * linesAtOnce * m.toStride] = tile[along][row];
    }
}

constexpr int squareSide = 8;
constexpr int squaresAcross = side / squareSide;
constexpr int squareThreads = squaresAcross * squaresAcross;

/// For 16-bit units, which are too narrow to keep memory busy one at a time. A thread turns a square of 16-byte lines
/// in its registers.
__global__ __launch_bounds__(squareThreads) void transposeSquaresKernel(const __grid_constant__ GridWalk<4> tiles,
                                                                        Matrices m, const std::uint16_t* from,
                                                                        std::uint16_t* to) {
    using Line = CopyUnits::Widest;
    pdlWaitAndTrigger();
    const Offsets<4> at = tiles[blockIdx.x];
    const int row = threadIdx.x % squaresAcross * squareSide;
    const int column = threadIdx.x / squaresAcross * squareSide;
    if (at[2] + row >= m.rows || at[3] + column >= m.columns) return;

    Line columns[squareSide];
#pragma unroll
    for (int i = 0; i < squareSide; ++i) {
        columns[i] = *reinterpret_cast<const Line*>(from + at[0] + (column + i) * m.fromStride + row);
    }
#pragma unroll
    for (int i = 0; i < squareSide; ++i) {
        constexpr unsigned lowHalves = 0x5410;
        constexpr unsigned highHalves = 0x7632;
        Line line;
#pragma unroll
        for (int pair = 0; pair < squareSide / 2; ++pair) {
            line.words[pair] = __byte_perm(columns[2 * pair].words[i / 2], columns[2 * pair + 1].words[i / 2],
                                           i % 2 == 0 ? lowHalves : highHalves);
        }
        *reinterpret_cast<Line*>(to + at[1] + (row + i) * m.toStride + column) = line;
    }
}

bool isInSquares(const CopyProblem& p, const Transposition& all) {
    std::int64_t lengths = all.rows | all.columns | all.fromStride | all.toStride;
    for (const auto& axis : all.tiles.axes) lengths |= axis.strides[0] | axis.strides[1];
    return allowsWidePacks(DType::F16, lengths, p.from, p.to);
}

/// Positions, offsets and page tables are int32.
LaunchShape shapeFor(const CopyProblem& p, std::int64_t blocks, int blockThreads = threads) {
    return {.blocks = blocks, .threads = blockThreads, .feedsEarlyReads = p.type == DType::I32};
}

template <class Unit>
void launchTiles(const CudaQueue& queue, const CopyProblem& p, const Transposition& all,
                 void (*kernel)(GridWalk<4>, Matrices, const Unit*, Unit*), int blockThreads = threads) {
    all.tiles.forEachPiece(mostGridSteps, [&](const Walk<4>& piece) {
        launchKernel(queue, kernel, shapeFor(p, piece.steps(), blockThreads), GridWalk<4>{piece},
                     Matrices{all.rows, all.columns, all.fromStride, all.toStride}, static_cast<const Unit*>(p.from),
                     static_cast<Unit*>(p.to));
    });
}

}  // namespace

void launch(const CudaQueue& queue, const CopyProblem& p) {
    if (p.walk.steps() == 0) return;
    const CopyUnits units{p};
    if (const auto all = Transposition::of(units); all && std::min(all->rows, all->columns) >= side / 4) {
        if (units.bytes == 4) return launchTiles(queue, p, *all, transposeKernel<std::uint32_t>);
        return isInSquares(p, *all) ? launchTiles(queue, p, *all, transposeSquaresKernel, squareThreads)
                                    : launchTiles(queue, p, *all, transposeKernel<std::uint16_t>);
    }
    units.withType([&]<class Unit>() {
        units.walk.forEachPiece(mostGridSteps, [&](const Walk<2>& piece) {
            launchKernel(queue, copyKernel<Unit>, shapeFor(p, ceilDiv(piece.steps(), unitsPerThread<Unit> * threads)),
                         GridWalk<2>{piece}, static_cast<const Unit*>(p.from), static_cast<Unit*>(p.to));
        });
    });
}

}  // namespace keel::kernels
