#pragma once

#include <cstdint>
#include <vector>

#include "Compute/KernelContext.h"
#include "Pipeline/Kernels/Batch/RandomSequence.h"

namespace keel::kernels {

/// What one sample's elements are drawn from.
struct Distribution {
    enum Kind : std::uint8_t {
        Coin,    ///< One with the probability `width`, or else zero.
        Range,   ///< From `low` to `low + width`, and no more than `highest`.
        Choice,  ///< One of `choices` of the problem's values, from `firstChoice` on.
        Normal,  ///< With the mean `low` and the standard deviation `width`.
    };

    Kind kind = Coin;
    double low = 0;
    double width = 0;
    double highest = 0;
    std::int64_t firstChoice = 0;
    std::int64_t choices = 0;
};

/// Fills a batch. A sample's nth element follows from the nth draw, or pair of draws, of its sequence, on either
/// device.
struct RandomProblem {
    struct Sample {
        RandomSequence sequence;
        Distribution distribution;
    };

    std::vector<Sample> samples;
    std::vector<double> values;
    const TensorListView* output = nullptr;
};

void launch(const KernelContext& context, const RandomProblem& problem);

}  // namespace keel::kernels
