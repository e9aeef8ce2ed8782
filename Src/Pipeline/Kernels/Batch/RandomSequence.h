#pragma once

#include <cstdint>

#include "Compute/SplitMix.h"

namespace keel::kernels {

/// One of a seed's many independent random sequences. Checkpoints rely on these never changing.
class RandomSequence {
public:
    KEEL_HOST_DEVICE RandomSequence(std::uint64_t seed, std::uint64_t sequence)
        : state_(mixBits(splitMix(seed, 0) + sequence)) {}

    KEEL_HOST_DEVICE std::uint64_t next() { return mixBits(state_ += splitMixStep); }
    KEEL_HOST_DEVICE void skip(std::uint64_t draws) { state_ += draws * splitMixStep; }

    /// From 0 up to, and without, 1.
    KEEL_HOST_DEVICE double fraction() { return static_cast<double>(next() >> 11) * 0x1p-53; }
    /// From 0 up to, and without, `count`.
    KEEL_HOST_DEVICE std::uint64_t below(std::uint64_t count) {
        return static_cast<std::uint64_t>(static_cast<__uint128_t>(next()) * count >> 64);
    }

private:
    std::uint64_t state_;
};

}  // namespace keel::kernels
