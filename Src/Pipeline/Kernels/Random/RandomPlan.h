#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

#include "Pipeline/Kernels/Batch/Elements.h"
#include "Pipeline/Kernels/Batch/Tasks.h"
#include "Pipeline/Kernels/Random/Random.h"

// A task is one tile of a sample.
namespace keel::kernels {

struct RandomSample {
    static constexpr int tileElements = 4096;

    std::int64_t firstTask;
    void* output;
    std::int64_t elements;
    RandomSequence sequence;
    Distribution distribution;

    KEEL_HOST_DEVICE double draw(std::int64_t element, const double* values) const {
        RandomSequence own = sequence;
        own.skip(element);
        const auto& [kind, low, width, highest, firstChoice, choices] = distribution;
        if (kind == Distribution::Normal) {
            own.skip(element);
            const double radius = sqrt(-2 * log(1 - own.fraction()));  // Box-Muller.
            return fma(radius * cos(6.283185307179586 * own.fraction()), width, low);
        }
        if (kind == Distribution::Coin) return own.fraction() < width ? 1 : 0;
        if (kind == Distribution::Choice) return values[firstChoice + own.below(choices)];
        const double value = fma(own.fraction(), width, low);  // Fused on both devices, for the same bits.
        return value < highest ? value : highest;
    }

    /// Writes one worker's share of a task.
    KEEL_HOST_DEVICE void fill(std::int64_t task, int worker, int workers, DType type, const double* values) const {
        const std::int64_t begin = (task - firstTask) * tileElements;
        const std::int64_t end = elements - begin < tileElements ? elements : begin + tileElements;
        for (std::int64_t i = begin + worker; i < end; i += workers) storeAs(type, output, i, draw(i, values));
    }
};

struct RandomPlan {
    std::vector<RandomSample> samples;
    std::int64_t tasks = 0;
};

void launchOnGpu(const KernelContext& context, const RandomProblem& problem, const RandomPlan& plan);

}  // namespace keel::kernels
