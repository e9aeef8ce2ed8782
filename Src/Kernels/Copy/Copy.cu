#include <algorithm>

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

/// Positions, offsets and page tables are int32.
LaunchShape shapeFor(const CopyProblem& p, std::int64_t blocks) {
    return {.blocks = blocks, .threads = threads, .feedsEarlyReads = p.type == DType::I32};
}

template <class Unit>
void launchTiles(const CudaQueue& queue, const CopyProblem& p, const Transposition& all) {
    all.tiles.forEachPiece(mostGridSteps, [&](const Walk<4>& piece) {
        launchKernel(queue, transposeKernel<Unit>, shapeFor(p, piece.steps()), GridWalk<4>{piece},
                     Matrices{all.rows, all.columns, all.fromStride, all.toStride}, static_cast<const Unit*>(p.from),
                     static_cast<Unit*>(p.to));
    });
}

}  // namespace

void launch(const CudaQueue& queue, const CopyProblem& p) {
    if (p.walk.steps() == 0) return;
    const CopyUnits units{p};
    if (const auto all = Transposition::of(units); all && std::min(all->rows, all->columns) >= side / 4) {
        return units.bytes == 2 ? launchTiles<std::uint16_t>(queue, p, *all)
                                : launchTiles<std::uint32_t>(queue, p, *all);
    }
    units.withType([&]<class Unit>() {
        units.walk.forEachPiece(mostGridSteps, [&](const Walk<2>& piece) {
            launchKernel(queue, copyKernel<Unit>, shapeFor(p, ceilDiv(piece.steps(), unitsPerThread<Unit> * threads)),
                         GridWalk<2>{piece}, static_cast<const Unit*>(p.from), static_cast<Unit*>(p.to));
        });
    });
}

}  // namespace keel::kernels
