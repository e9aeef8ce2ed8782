#pragma once

#include <cstdint>

#include "Compute/SplitMix.h"
#include "Compute/Tensor.h"
#include "Kernels/Queues.h"

namespace keel::kernels {

/// y = x / (1 - rate), or with that probability zero.
struct DropoutProblem {
    DType type = DType::F32;
    std::int64_t elements = 0;
    float rate = 0;
    std::uint64_t stream = 0;  ///< Tells apart the dropouts that share a seed.
    const std::uint64_t* seed = nullptr;
    const void* x = nullptr;
    void* y = nullptr;
};

/// Each element's factor, as a pure function of its place. A resumed run relies on it never changing.
class DropoutMask {
public:
    KEEL_HOST_DEVICE explicit DropoutMask(const DropoutProblem& problem)
        : state_(splitMix(problem.stream, *problem.seed)),
          threshold_(problem.rate < 1 ? static_cast<std::uint32_t>(problem.rate * 0x1p32F) : 0),
          scale_(problem.rate < 1 ? 1 / (1 - problem.rate) : 0) {}

    /// One draw serves two neighbours.
    KEEL_HOST_DEVICE float operator()(std::uint64_t place) const {
        return static_cast<std::uint32_t>(splitMix(state_, place / 2) >> place % 2 * 32) < threshold_ ? 0 : scale_;
    }

private:
    std::uint64_t state_;
    std::uint32_t threshold_;
    float scale_;
};

void launch(const CudaQueue& queue, const DropoutProblem& problem);
void launch(ThreadPool& threads, const DropoutProblem& problem);

}  // namespace keel::kernels
