#pragma once

#include <algorithm>
#include <cstdint>

#include "Kernels/Convolution/Arrange.h"
#include "Kernels/Queues.h"

namespace keel::kernels {

/// The gradient of a convolution's weight. For each group it is the product of the result's gradient, transposed, with
/// the windows. That has few sums and very long ones, so the places are split, and the parts are added in order.
struct FilterGradientProblem {
    /// Each split is a multiple of this many places.
    static constexpr int stepPlaces = 64;

    ConvolutionProblem forward;  ///< Its sizes, and x.
    int splits = 1;
    const void* dy = nullptr;       ///< [places, features]
    float* parts = nullptr;         ///< Scratch: [splits, features, filterStride]
    const float* addend = nullptr;  ///< Like the gradient, or null.
    float* gradient = nullptr;      ///< In FilterLayout::stored.

    struct Split {
        int begin;
        int end;
    };

    /// The last ones may be short, or end before they begin.
    KEEL_HOST_DEVICE Split splitAt(int split) const {
        const int places = forward.window.places();
        const int length = roundUp(ceilDiv(places, splits), stepPlaces);
        return {split * length, (split + 1) * length < places ? (split + 1) * length : places};
    }

    KEEL_HOST_DEVICE std::int64_t partElements() const {
        return std::int64_t{forward.features()} * forward.filterStride();
    }
    KEEL_HOST_DEVICE float* partOf(int split, int feature) const {
        return parts + split * partElements() + std::int64_t{feature} * forward.filterStride();
    }

    /// Enough to fill a device, if they are long enough to repay adding them up. It is the same for every CPU.
    int usefulSplits(bool onCuda, int multiprocessors) const {
        const std::int64_t wantedSums = onCuda ? std::int64_t{multiprocessors} << 16 : 1 << 20;
        const int most = std::min(forward.window.places() / (4 * stepPlaces), onCuda ? 4 * multiprocessors : 32);
        return static_cast<int>(std::max<std::int64_t>(std::min<std::int64_t>(wantedSums / partElements(), most), 1));
    }
};

void launch(const CudaQueue& queue, const FilterGradientProblem& problem);
void launch(ThreadPool& threads, const FilterGradientProblem& problem);

// Both write the parts with the tensor cores. They take 16-bit problems whose groups have whole packs of features, with
// dy aligned to 16 bytes.
namespace filters {

void launchOnWarps(const CudaQueue& queue, const FilterGradientProblem& problem);
/// Only for Hopper.
void launchOnWarpgroups(const CudaQueue& queue, const FilterGradientProblem& problem);

}  // namespace filters
}  // namespace keel::kernels
