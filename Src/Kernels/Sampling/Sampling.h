#pragma once

#include <cmath>
#include <cstdint>

#include "Compute/Arithmetic.h"
#include "Compute/LayerOptions.h"
#include "Compute/Tensor.h"
#include "Kernels/Queues.h"

namespace keel::kernels {

/// Picks a token from each row: the largest of logit / temperature + gumbelNoise among the tokens that top-k, top-p
/// and min-p keep, which is a draw from their softmax (the Gumbel-max trick). Ties go to the lowest id. Minus infinity
/// is never picked. A row that has nothing else, or has any NaN or plus infinity, gives -1.
struct SampleProblem {
    DType type = DType::F32;
    std::int64_t rows = 0;
    std::int64_t width = 0;
    const void* logits = nullptr;
    const Sampling* settings = nullptr;      ///< [rows]
    const std::int32_t* counters = nullptr;  ///< [rows]: a seed and a counter fix the draw.
    std::int32_t* ids = nullptr;
    std::uint64_t* partials = nullptr;  ///< CUDA only. Scratch: [rows, sampleSlices(width), 2]
};

/// The lowest logit that min-p keeps.
KEEL_HOST_DEVICE inline float minPCutoff(const Sampling& settings, float largest) {
    if (!(settings.minP > 0)) return -INFINITY;
    return fminf(largest + settings.temperature * logf(settings.minP), largest);
}

/// CUDA searches a row in at most this many slices at once.
KEEL_HOST_DEVICE constexpr std::int64_t sampleSlices(std::int64_t width) {
    return ceilDiv(width, 2048);
}

/// Readies the next decode step: each live row takes its sampled token and moves one position on.
struct AdvanceProblem {
    std::int64_t rows = 0;
    const std::int32_t* sampled = nullptr;
    std::int32_t* tokens = nullptr;
    std::int32_t* positions = nullptr;  ///< Negative on a row that is not live.
};

void launch(const CudaQueue& queue, const SampleProblem& problem);
void launch(ThreadPool& threads, const SampleProblem& problem);
void launch(const CudaQueue& queue, const AdvanceProblem& problem);
void launch(ThreadPool& threads, const AdvanceProblem& problem);

}  // namespace keel::kernels
