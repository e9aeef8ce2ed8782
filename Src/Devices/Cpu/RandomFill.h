#pragma once

#include <cstdint>

#include "Compute/SplitMix.h"
#include "Compute/Tensor.h"
#include "Compute/ThreadPool.h"

namespace keel::cpu {

/// The one sequence from which all fills draw.
constexpr std::uint64_t randomBitsAt(std::uint64_t position) {
    return splitMix(0, position);
}

enum class Distribution : std::uint8_t {
    Uniform,  ///< From zero to one.
    Normal,   ///< With mean zero and deviation one.
};

/// tensor[i] = offset + scale * draw, where the draw depends only on randomBitsAt(start + i).
struct RandomFill {
    TensorView tensor;
    Distribution distribution = Distribution::Uniform;
    float offset = 0;
    float scale = 1;
    std::uint64_t start = 0;
};

void fillRandom(ThreadPool& threads, const RandomFill& fill);

}  // namespace keel::cpu
