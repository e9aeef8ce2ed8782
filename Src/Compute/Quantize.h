#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "Compute/QuantizedMatrix.h"

// The arithmetic of quantizing, which both devices run. It gives the same bits on each, because every step is one
// correctly rounded operation in a fixed order: no product here is followed by a sum that a compiler could fuse.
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

/// The signed number of steps that stands for a value.
KEEL_HOST_DEVICE inline float int4Steps(float value, float inverseScale, float zero) {
    const float steps = rintf(value * inverseScale);
    const float raised = steps > -zero ? steps : -zero;  // On x86 these are one instruction each, and fmaxf is not.
    return raised < 15 - zero ? raised : 15 - zero;
}

/// The scale and zero point for the `count` values that `load(i)` gives. Of some scales near the one that spans the
/// values, it takes the one with the least squared error, counting large weights for more because they matter more to a
/// model. It takes none whose plain squared error is worse than the spanning scale's.
template <class Load>
KEEL_HOST_DEVICE Int4Group fitGroup(const Load& load, int count) {
    float lowest = 0;
    float highest = 0;
    float magnitudes = 0;
    for (int i = 0; i < count; ++i) {
        lowest = fminf(lowest, load(i));
        highest = fmaxf(highest, load(i));
        magnitudes += fabsf(load(i));
    }
    const float usualMagnitude = magnitudes / static_cast<float>(count);
    const float spanningScale = fmaxf(highest / 15 - lowest / 15, 0x1p-120F);
    const float zero = fminf(rintf(-lowest / spanningScale), 15);

    // The scales are tried side by side, which a CPU does in vectors.
    constexpr int candidates = 12;
    constexpr int spanning = 2;
    float scales[candidates];
    float inverses[candidates];
    for (int c = 0; c < candidates; ++c) {
        const float scale = spanningScale * (static_cast<float>(64 + spanning - c) / 64);
        scales[c] = Int4Group{bitsAs<std::uint32_t>(scale)}.scale();
        inverses[c] = 1 / scales[c];
    }
    float errors[candidates] = {};
    float weightedErrors[candidates] = {};
    for (int i = 0; i < count; ++i) {
        const float value = load(i);
        const float importance = fabsf(value) + usualMagnitude;
        for (int c = 0; c < candidates; ++c) {
            const float miss = fmaf(int4Steps(value, inverses[c], zero), scales[c], -value);
            errors[c] = fmaf(miss, miss, errors[c]);
            weightedErrors[c] = fmaf(miss * importance, miss, weightedErrors[c]);
        }
    }
    float bestScale = scales[spanning];
    float leastError = weightedErrors[spanning];
    for (int c = 0; c < candidates; ++c) {
        if (!(weightedErrors[c] < leastError && errors[c] <= errors[spanning])) continue;
        bestScale = scales[c];
        leastError = weightedErrors[c];
    }
    return {bitsAs<std::uint32_t>(bestScale) | static_cast<std::uint32_t>(zero)};
}

/// Where a task's results go. `row` counts from the task's first.
template <class Code>
KEEL_HOST_DEVICE Code* codesOf(const RowsToQuantize& task, std::int64_t row) {
    return reinterpret_cast<Code*>(static_cast<std::uint8_t*>(task.to) +
                                   (task.firstRow + row) * task.layout.rowBytes());
}

template <class Scale>
KEEL_HOST_DEVICE Scale* scalesOf(const RowsToQuantize& task, std::int64_t row) {
    return const_cast<Scale*>(task.layout.scales<Scale>(task.to)) + (task.firstRow + row) * task.layout.scalesPerRow();
}

/// Writes the codes and the groups of one Int4 block, whose element i is `load(i)`. It loads no padding.
template <class Load>
KEEL_HOST_DEVICE void quantizeBlock(const RowsToQuantize& task, std::int64_t row, std::int64_t block,
                                    const Load& load) {
    const int groupSize = task.layout.groupSize();
    std::uint32_t* const words = codesOf<std::uint32_t>(task, row) + block * Int4Group::words;
    Int4Group* groups = scalesOf<Int4Group>(task, row) + block * task.layout.groupsPerBlock();
    for (int start = 0; start < Int4Group::size; start += groupSize) {
        const std::int64_t left = task.layout.columns - block * Int4Group::size - start;
        const int count = left < groupSize ? static_cast<int>(left) : groupSize;
        const Int4Group group = count > 0 ? fitGroup([&](int i) { return load(start + i); }, count) : Int4Group{};
        *groups++ = group;

        const auto zero = static_cast<float>(group.zero());
        const float inverse = count > 0 ? 1 / group.scale() : 0;
        for (int index = start / 8; index < (start + groupSize) / 8; ++index) {
            const int first = index / 4 * 32 + index % 4 * 2;
            std::uint32_t word = 0;
            for (int code = 0; code < 8; ++code) {
                const int i = first + code / 2 * 8 + code % 2;
                const float steps = i < start + count ? int4Steps(load(i), inverse, zero) : 0;
                word |= static_cast<std::uint32_t>(steps + zero) << Int4Group::shiftOf(i);
            }
            words[Int4Group::wordOf(first)] = word;
        }
    }
}

}  // namespace keel
