#pragma once

#include <cmath>
#include <cstdint>

#include "Kernels/Ranking.h"

// Keys for tokens. Unlike other elements, a token whose score is minus infinity or NaN can never be picked.
namespace keel::kernels {

/// Zero for such a score.
__device__ inline std::uint32_t rankOf(float score) {
    return score > -INFINITY ? orderOf(score) : 0;
}

__device__ inline TopKey entryOf(float score, std::int64_t id) {
    return score > -INFINITY ? topKeyOf(score, id) : 0;
}

/// -1 for no token.
__device__ inline std::int32_t idOf(TopKey entry) {
    return entry == 0 ? -1 : static_cast<std::int32_t>(indexOfKey(entry));
}

}  // namespace keel::kernels
