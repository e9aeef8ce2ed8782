#pragma once

#include <cstdint>

#include "Compute/Arithmetic.h"

namespace keel::kernels {

/// One of a seed's many independent random sequences (SplitMix64). Checkpoints rely on these never changing.
class RandomSequence {
public:
    KEEL_HOST_DEVICE RandomSequence(std::uint64_t seed, std::uint64_t sequence)
        : state_(mix(mix(seed + step) + sequence)) {}

    KEEL_HOST_DEVICE std::uint64_t next() { return mix(state_ += step); }
    KEEL_HOST_DEVICE void skip(std::uint64_t draws) { state_ += draws * step; }

    /// From 0 up to, and without, 1.
    KEEL_HOST_DEVICE double fraction() { return static_cast<double>(next() >> 11) * 0x1p-53; }
    /// From 0 up to, and without, `count`.
    KEEL_HOST_DEVICE std::uint64_t below(std::uint64_t count) {
        return static_cast<std::uint64_t>(static_cast<__uint128_t>(next()) * count >> 64);
    }

private:
    static constexpr std::uint64_t step = 0x9e3779b97f4a7c15;

    KEEL_HOST_DEVICE static std::uint64_t mix(std::uint64_t bits) {
        bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
        bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
        return bits ^ bits >> 31;
    }

    std::uint64_t state_;
};

}  // namespace keel::kernels
