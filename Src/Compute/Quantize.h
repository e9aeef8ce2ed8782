#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "Compute/QuantizedMatrix.h"

// Rounding to FP8, with the same bits on both devices.
namespace keel {

inline constexpr float largestFp8 = 448;

/// Never zero, so that a row of zeros stays finite.
KEEL_HOST_DEVICE inline float fp8ScaleFor(float largestMagnitude) {
    return fmaxf(largestMagnitude / largestFp8, FLT_MIN);
}

/// Rounds to nearest, ties to even, and saturates.
KEEL_HOST_DEVICE inline std::uint8_t encodeFp8(float value) {
    const float magnitude = fminf(fabsf(value), largestFp8);
    const auto bits = bitsAs<std::uint32_t>(magnitude);
    const std::uint32_t code = magnitude < 0x1p-6F ? static_cast<std::uint32_t>(rintf(magnitude * 0x1p9F))
                                                   : ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
    return static_cast<std::uint8_t>(code | (bitsAs<std::uint32_t>(value) >> 24 & 0x80));
}

}  // namespace keel
