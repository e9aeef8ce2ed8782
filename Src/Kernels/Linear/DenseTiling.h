#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <limits>

#include "Compute/Arithmetic.h"
#include "Kernels/Linear/Linear.h"

// How DenseLinear.cu cuts a product into tiles.
namespace keel::kernels::dense {

/// The inputs that one stage of the ring holds.
inline constexpr int stepInputs = 64;

struct Tiling {
    int rows;
    int outputs;
    int stages;
    /// Split-K: the blocks of a cluster, if each takes a part of the inputs of one tile.
    int splits = 1;
    /// Whether blocks stay for many tiles, each with two consumers, in pairs ("sharers") that multicast their weights.
    bool persistent = false;

    KEEL_HOST_DEVICE constexpr int sharers() const { return persistent ? 2 : 1; }
    KEEL_HOST_DEVICE constexpr int consumers() const { return persistent ? 2 : 1; }
    KEEL_HOST_DEVICE constexpr int clusterBlocks() const { return splits * sharers(); }
};

/// Those that are not persistent take under half of the shared memory, which leaves room for the next layer's blocks.
inline constexpr Tiling tilings[]{
    {.rows = 64, .outputs = 32, .stages = 8, .splits = 4},
    {.rows = 64, .outputs = 32, .stages = 8, .splits = 2},
    {.rows = 64, .outputs = 64, .stages = 6, .splits = 2},
    {.rows = 64, .outputs = 64, .stages = 6},
    {.rows = 64, .outputs = 96, .stages = 5},
    {.rows = 64, .outputs = 128, .stages = 9, .persistent = true},
    {.rows = 128, .outputs = 128, .stages = 7, .persistent = true},
    {.rows = 128, .outputs = 192, .stages = 5, .persistent = true},
};

/// A product under one tiling. A job is a tile for each sharer of a cluster, one above the other.
struct Cut {
    /// Rows are spread evenly, because TMA zero-fills out-of-bounds ones more slowly than it loads real ones.
    int tileRows;
    int jobsAcross;
    int jobs;
    int steps;  ///< Of one block through one tile.

    Cut(const LinearProblem& p, const Tiling& tiling) {
        const std::int64_t jobsDown = ceilDiv(p.rows, tiling.rows * tiling.sharers());
        tileRows = static_cast<int>(ceilDiv(p.rows, jobsDown * tiling.sharers()));
        jobsAcross = static_cast<int>(ceilDiv(p.outputs, tiling.outputs));
        jobs = static_cast<int>(jobsDown * jobsAcross);
        steps = static_cast<int>(ceilDiv(p.inputs, stepInputs * tiling.splits));
    }
};

/// Ranks the tilings of a product. The factors are fitted to timings on an H100 of whole layers with widths from 384 to
/// 4,096 and 16 to 8,192 rows, where on average a product's best tiling would save the layer under 1% more.
inline double costOf(const LinearProblem& p, const Tiling& tiling, int multiprocessors) {
    const Cut cut{p, tiling};
    const double load = static_cast<double>(cut.jobs) * tiling.clusterBlocks() / multiprocessors;
    if (tiling.splits > 1 && load > 2) return std::numeric_limits<double>::infinity();

    const double waves = std::ceil(load);
    const double productCycles = tiling.rows * tiling.outputs / 32.0;
    const double loadedRows = cut.tileRows + static_cast<double>(tiling.outputs) / tiling.sharers();
    // Loads are bound by the busiest multiprocessor's link, and by L2, which all of them share.
    const double step = waves * productCycles + (3 * waves + 6 * load) * loadedRows;
    const double lastStores = 16 * productCycles;
    // A persistent block needs all the shared memory, so it cannot start beside the previous layer's.
    return cut.steps * step + lastStores + 400 * (tiling.splits - 1) + (tiling.persistent ? 4000 : 0);
}

/// An index into `tilings`.
inline std::size_t chooseTiling(const LinearProblem& p, int multiprocessors) {
    const auto cost = [&](const Tiling& tiling) { return costOf(p, tiling, multiprocessors); };
    return std::ranges::min_element(tilings, {}, cost) - std::begin(tilings);
}

}  // namespace keel::kernels::dense
