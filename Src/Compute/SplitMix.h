#pragma once

#include <cstdint>

#include "Compute/Arithmetic.h"

// The SplitMix64 generator. Seeded results and pipelines' checkpoints rely on it never changing.
namespace keel {

inline constexpr std::uint64_t splitMixStep = 0x9e3779b97f4a7c15;

KEEL_HOST_DEVICE constexpr std::uint64_t mixBits(std::uint64_t bits) {
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

/// Output `index` of the generator that starts in this state.
KEEL_HOST_DEVICE constexpr std::uint64_t splitMix(std::uint64_t state, std::uint64_t index) {
    return mixBits(state + (index + 1) * splitMixStep);
}

}  // namespace keel
