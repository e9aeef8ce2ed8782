#pragma once

#include <cstdint>

#include "Kernels/Convolution/Convolution.h"
#include "Kernels/Queues.h"

namespace keel::kernels {

/// Where each element of a convolution's filters lies in some tensor.
struct FilterLayout {
    std::int64_t origin = 0;
    std::int64_t group = 0;
    std::int64_t feature = 0;  ///< Within a group, as is the channel.
    std::int64_t channel = 0;
    std::int64_t row = 0;
    std::int64_t column = 0;

    /// PyTorch's: [features, groupChannels, rows, columns].
    static FilterLayout stored(const ConvolutionProblem& p) {
        return {.group = std::int64_t{p.groupFeatures} * p.depth(),
                .feature = p.depth(),
                .channel = p.depth() / p.groupChannels,
                .row = p.window.across.size,
                .column = 1};
    }

    /// That of ConvolutionProblem::filters.
    static FilterLayout arranged(const ConvolutionProblem& p) {
        return {.group = std::int64_t{p.groupFeatures} * p.filterStride(),
                .feature = p.filterStride(),
                .channel = 1,
                .row = std::int64_t{p.window.across.size} * p.groupChannels,
                .column = p.groupChannels};
    }

    /// Of term k of one of the convolution's features.
    KEEL_HOST_DEVICE std::int64_t indexOf(const ConvolutionProblem& p, unsigned ofFeature, unsigned k) const {
        const unsigned pixel = k / p.groupChannels;
        return origin + ofFeature / p.groupFeatures * group + ofFeature % p.groupFeatures * feature +
               k % p.groupChannels * channel + pixel / p.window.across.size * row +
               pixel % p.window.across.size * column;
    }
};

/// Copies filters to the layout that a convolution reads. It may read them early, once this has ended.
struct ArrangeProblem {
    ConvolutionProblem convolution;  ///< Only its sizes.
    FilterLayout layout;
    const void* from = nullptr;
    void* filters = nullptr;
};

void launch(const CudaQueue& queue, const ArrangeProblem& problem);
void launch(ThreadPool& threads, const ArrangeProblem& problem);

}  // namespace keel::kernels
