#pragma once

#include <cmath>
#include <cstdint>
#include <iterator>
#include <limits>

#include "Kernels/Convolution/Convolution.h"

// How ImplicitGemm.cuh cuts a convolution into tiles.
namespace keel::kernels::implicit {

/// The terms of a sum that one stage of the ring holds.
inline constexpr int stepDepth = 64;

struct Tiling {
    int places;
    int features;
    int stages;
    int residents;  ///< The blocks that share a multiprocessor on Hopper.
    /// Whether x is read an element at a time, since a pixel's channels do not come in packs of 16 bytes.
    bool gathers = false;
    /// Split-K on Hopper: the most blocks of a cluster, each of which takes a part of the depth of one tile.
    int mostSplits = 1;

    /// Each warp has 16 places.
    KEEL_HOST_DEVICE constexpr int threads() const { return 2 * places; }
};

/// The last has too much shared memory for any card but Hopper.
inline constexpr Tiling tilings[]{
    {.places = 128, .features = 64, .stages = 3, .residents = 2, .gathers = true},
    {.places = 64, .features = 64, .stages = 6, .residents = 2, .mostSplits = 4},
    {.places = 128, .features = 64, .stages = 3, .residents = 3},
    {.places = 128, .features = 128, .stages = 3, .residents = 2},
    {.places = 128, .features = 256, .stages = 4, .residents = 1},
};

constexpr int countTilings(bool onHopper) {
    return static_cast<int>(std::size(tilings)) - (onHopper ? 0 : 1);
}

struct Choice {
    int tiling = 0;
    int splits = 1;
};

inline std::int64_t countBlocks(const ConvolutionProblem& p, const Choice& choice) {
    const Tiling& tiling = tilings[choice.tiling];
    return std::int64_t{ceilDiv(p.window.places(), tiling.places)} * p.groups *
           ceilDiv(p.groupFeatures, tiling.features) * choice.splits;
}

/// About how many cycles the busiest multiprocessor takes. A step lasts as long as its loads.
inline double costOf(const ConvolutionProblem& p, const Choice& choice, int multiprocessors) {
    const Tiling& tiling = tilings[choice.tiling];
    const auto waves = static_cast<double>(ceilDiv(countBlocks(p, choice), multiprocessors));
    const double products = 3.0 * (tiling.places + tiling.features) * ceilDiv(p.depth(), stepDepth * choice.splits);
    const double stores = tiling.places * tiling.features / 8.0;
    const double exchange = choice.splits > 1 ? 1500 : 0;
    // Blocks that share a multiprocessor hide each other's start.
    const double starts = 4000 * std::ceil(waves / tiling.residents);
    return waves * (products + stores + exchange) + starts;
}

inline Choice choose(const ConvolutionProblem& p, bool gathers, bool onHopper, int multiprocessors) {
    Choice best;
    double least = std::numeric_limits<double>::infinity();
    for (int tiling = 0; tiling < countTilings(onHopper); ++tiling) {
        if (tilings[tiling].gathers != gathers) continue;
        for (int splits = 1; splits <= (onHopper ? tilings[tiling].mostSplits : 1); splits *= 2) {
            if (const double cost = costOf(p, {tiling, splits}, multiprocessors); cost < least) {
                best = {tiling, splits};
                least = cost;
            }
        }
    }
    return best;
}

// Both take 16-bit problems whose groups have whole packs of features, with all but x aligned to 16 bytes.

void launchOnWarps(const CudaQueue& queue, const ConvolutionProblem& problem, const Choice& choice);
/// Only for Hopper.
void launchOnWarpgroups(const CudaQueue& queue, const ConvolutionProblem& problem, const Choice& choice);

}  // namespace keel::kernels::implicit
