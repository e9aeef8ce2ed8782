#pragma once

#include <cmath>
#include <cstdint>

#include "Compute/SplitMix.h"

namespace keel::kernels {

/// Gumbel noise as a pure function of a seed, a counter and a token id. A draw therefore repeats under replay, in
/// any batch and on either device.
class GumbelNoise {
public:
    KEEL_HOST_DEVICE GumbelNoise(std::uint64_t seed, std::int32_t counter)
        : stream_(splitMix(splitMix(seed, 0), static_cast<std::uint32_t>(counter))) {}

    KEEL_HOST_DEVICE float operator()(std::int64_t id) const { return -logf(-log1pf(-uniform(id))); }

    /// The draw behind a token's noise, which is at most -log of it.
    KEEL_HOST_DEVICE float uniform(std::int64_t id) const {
        // The winning draws are those nearest zero, where a float is finest. The top stays short of one.
        return static_cast<float>((splitMix(stream_, id) >> 24) + 1) * 0x1.fffffep-41F;
    }

private:
    std::uint64_t stream_;
};

}  // namespace keel::kernels
