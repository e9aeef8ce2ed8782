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

/// Each fits the shared memory of every card.
inline constexpr Tiling tilings[]{
    {.places = 128, .features = 64, .stages = 3, .residents = 2, .gathers = true},
    {.places = 64, .features = 64, .stages = 6, .residents = 2, .mostSplits = 4},
    {.places = 64, .features = 128, .stages = 3, .residents = 3},
    {.places = 128, .features = 64, .stages = 3, .residents = 3},
    {.places = 128, .features = 128, .stages = 3, .residents = 2},
};

inline constexpr int tilingCount = std::size(tilings);

struct Choice {
    int tiling = 0;
    int splits = 1;
};

inline std::int64_t countBlocks(const ConvolutionProblem& p, const Choice& choice) {
    const Tiling& tiling = tilings[choice.tiling];
    return std::int64_t{ceilDiv(p.window.places(), tiling.places)} * p.groups *
           ceilDiv(p.groupFeatures, tiling.features) * choice.splits;
}

/// Ranks the choices by the time of the busiest multiprocessor, in rows loaded. The factors are fitted to timings on an
/// H200 of ResNet-50's layers for 1, 16 and 256 images, where each layer's best choice would save under 4% more.
inline double costOf(const ConvolutionProblem& p, const Choice& choice, int multiprocessors) {
    const Tiling& tiling = tilings[choice.tiling];
    const auto waves = static_cast<double>(ceilDiv(countBlocks(p, choice), multiprocessors));
    const double steps = ceilDiv(p.depth(), stepDepth * choice.splits);
    const double loads = steps * (tiling.places + tiling.features);
    const double stores = tiling.places * tiling.features / 16.0;
    const double exchange = choice.splits > 1 ? 600 : 0;
    // Blocks that share a multiprocessor hide each other's waits.
    const double waits = (500 + 100 * steps) * std::ceil(waves / tiling.residents);
    return waves * (loads + stores + exchange) + waits;
}

inline Choice choose(const ConvolutionProblem& p, bool gathers, bool onHopper, int multiprocessors) {
    Choice best;
    double least = std::numeric_limits<double>::infinity();
    for (int tiling = 0; tiling < tilingCount; ++tiling) {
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

/// Fitted to the same layers for 8, 32 and 256 images. Shallow tiles gain only if a block's two consumers can overlap.
inline bool repaysPersisting(const ConvolutionProblem& p, int multiprocessors) {
    constexpr int tileElements = 16384;
    const std::int64_t tiles = std::int64_t{p.window.places()} * p.features() / tileElements;
    return p.depth() > 8 * stepDepth ? tiles > multiprocessors / 3 : tiles / 2 >= multiprocessors;
}

// All take 16-bit problems whose groups have whole packs of features, with all but x aligned to 16 bytes.

/// Whether the kernel for first layers takes it, and has a patch for each multiprocessor.
bool suitsStem(const ConvolutionProblem& problem, int multiprocessors);
void launchStem(const CudaQueue& queue, const ConvolutionProblem& problem);

/// Only for Hopper.
bool canPersist(const ConvolutionProblem& problem);
void launchPersistent(const CudaQueue& queue, const ConvolutionProblem& problem);

void launchOnWarps(const CudaQueue& queue, const ConvolutionProblem& problem, const Choice& choice);
/// Only for Hopper.
void launchOnWarpgroups(const CudaQueue& queue, const ConvolutionProblem& problem, const Choice& choice);

}  // namespace keel::kernels::implicit
