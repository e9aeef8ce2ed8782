#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <limits>

#include "Compute/Arithmetic.h"
#include "Kernels/Linear/Linear.h"

// How SwappedLinear.cu cuts a product into tiles.
namespace keel::kernels::swapped {

/// The weight rows of one wgmma, and so of one consumer.
inline constexpr int consumerRows = 64;
inline constexpr int mostRows = 256;
inline constexpr int tileHeights[]{16, 32, 64, 96, 128, 192, mostRows};
inline constexpr int leastRoundedHeight = 96;

/// As many as there are registers for.
constexpr int mostConsumers(int rows, bool widens) {
    return rows <= (widens ? 64 : 128) ? 4 : 2;
}

struct Tiling {
    int rows;  ///< Of x: one of `tileHeights`.
    int consumers;
    /// Split-K: the blocks of a cluster, each of which takes a part of the inputs of one tile.
    int splits;
};

/// Whether the weights pass through registers, to be widened to the type of x.
inline bool widensWeights(const LinearProblem& p) {
    return p.quantization != Quantization::None && !roundsInputToFp8(p);
}

/// The stages that it takes to pass all the inputs.
inline std::int64_t countSteps(const LinearProblem& p) {
    return ceilDiv(p.inputs, p.quantization == Quantization::None ? 64 : 128);
}

/// Widening weights for the fewest rows needs many warps to hide its latency, and leaves few sums to gather.
inline bool splitsFinely(const LinearProblem& p, int tileRows) {
    return widensWeights(p) && tileRows == tileHeights[0];
}

/// Ranks the tilings of a product, in rough microseconds on an H100. Reading the weights takes all of them equally
/// long, so that is left out.
inline double costOf(const LinearProblem& p, const Tiling& tiling, int multiprocessors) {
    const auto [rows, consumers, splits] = tiling;
    const std::int64_t tilesDown = ceilDiv(p.rows, rows);
    const std::int64_t blocks =
        tilesDown * ceilDiv(p.quantized().rows, std::int64_t{consumers} * consumerRows) * splits;
    // A cluster must lie in one group of multiprocessors, and those do not all divide by more than two.
    const int room = splits > 4 ? multiprocessors * 3 / 4 : splits > 2 ? multiprocessors * 10 / 11 : multiprocessors;
    if (splits > 1 && (p.gated || blocks > room || splits > countSteps(p)))
        return std::numeric_limits<double>::infinity();

    const bool widens = widensWeights(p);
    const double arithmetic =
        widens ? std::max(consumers * std::max(rows / 400.0, 0.12 + rows / 800.0), 0.31) : consumers * rows / 720.0;
    const int weightBytes = p.quantized().hasFourBits() ? 64 : 128;
    const double loads = (consumers * consumerRows * weightBytes + rows * (widens ? 256 : 128)) / 110e3;
    const double steps = static_cast<double>(countSteps(p)) / splits;
    const int gathers = splitsFinely(p, rows) ? std::min(splits - 1, 2) : splits - 1;
    const double ends = 2.5 + rows / 80.0 + gathers * (0.4 + consumers * rows / 256.0);
    const double waves = std::ceil(static_cast<double>(blocks) / multiprocessors);
    // More tiles down than are needed read the weights again, and so cannot keep them out of L2.
    const double rereading =
        0.7 + 0.3 * static_cast<double>(tilesDown) / static_cast<double>(ceilDiv(p.rows, mostRows));
    return waves * (steps * std::max(arithmetic, loads) + ends) * rereading;
}

inline Tiling chooseTiling(const LinearProblem& p, int multiprocessors) {
    Tiling best{};
    double least = std::numeric_limits<double>::infinity();
    for (const int rows : tileHeights) {
        if (roundsInputToFp8(p) && rows < leastRoundedHeight) continue;
        for (int consumers = 1; consumers <= mostConsumers(rows, widensWeights(p)); ++consumers) {
            for (const int splits : {1, 2, 3, 4, 6}) {
                if (splits > 4 && !splitsFinely(p, rows)) continue;
                const double cost = costOf(p, {rows, consumers, splits}, multiprocessors);
                if (cost >= least) continue;
                best = {rows, consumers, splits};
                least = cost;
            }
        }
    }
    return best;
}

}  // namespace keel::kernels::swapped
