#pragma once

#include <cstdint>

#include "Compute/Tensor.h"
#include "Compute/ThreadPool.h"

namespace keel::cpu {

/// The SplitMix64 sequence, which can be read at any position.
constexpr std::uint64_t randomBitsAt(std::uint64_t position) {
    std::uint64_t bits = (position + 1) * 0x9e3779b97f4a7c15ULL;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9ULL;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebULL;
    return bits ^ (bits >> 31);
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
