#pragma once

#include <cmath>
#include <cstdint>

#include "Compute/Arithmetic.h"

// What attention does to each head before it uses it.
namespace keel::kernels {

inline constexpr int maxHeadSize = 512;

/// An RMS norm of each head. Its gains are `gain` plus the offset, and with neither there is no norm.
struct HeadNorm {
    const void* gain = nullptr;  ///< [headSize], or null.
    float gainOffset = 0;
    float epsilon = 0;

    KEEL_HOST_DEVICE bool applies() const { return gain != nullptr || gainOffset != 0; }
};

/// Rotary embedding (RoPE): turns elements i and i + pairs of a head by the angle of its row's position.
///
/// Kernels pair up the elements past those too, and turn them by nothing.
struct HeadRotation {
    int pairs = 0;        ///< Zero for no rotation.
    float magnitude = 1;  ///< Of the sines and cosines.
    float queryGrowth = 0;
    std::int32_t originalContext = 1;
    /// Turns per position in 0.64 fixed point: [pairs], and then as many for long sequences if there are any.
    const std::uint64_t* frequencies = nullptr;

    KEEL_HOST_DEVICE bool applies() const { return frequencies != nullptr; }
    KEEL_HOST_DEVICE int lowOf(int pair) const { return pair < pairs ? pair : pair + pairs; }
    KEEL_HOST_DEVICE int highOf(int pair, int headSize) const { return pair + (pair < pairs ? pairs : headSize / 2); }

    /// The angle, within [-1, 1). The product wraps at whole turns, and so is as exact at position 100,000 as at 1.
    KEEL_HOST_DEVICE float halfTurns(int pair, std::int32_t position, bool isLong) const {
        const std::uint64_t turns = frequencies[isLong ? pairs + pair : pair] * static_cast<std::uint64_t>(position);
        return static_cast<float>(static_cast<std::int32_t>(turns >> 32)) * 0x1p-31F;
    }

    /// What all of a query is multiplied by.
    KEEL_HOST_DEVICE float queryFactor(std::int32_t position) const {
        if (queryGrowth == 0 || position < originalContext) return 1;
        const std::int32_t contexts = position / originalContext;
        return 1 + queryGrowth * logf(1 + static_cast<float>(contexts));
    }
};

}  // namespace keel::kernels
