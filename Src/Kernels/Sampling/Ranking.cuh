#pragma once

#include <cmath>
#include <cstdint>

// A score and a token in one integer, so that a maximum finds both.
namespace keel::kernels {

/// An integer that orders as the float does. Zero is for what can never be picked.
__device__ inline std::uint32_t rankOf(float value) {
    const std::uint32_t bits = __float_as_uint(value + 0.0F);  // The sum joins the two zeros.
    return value > -INFINITY ? bits ^ (bits >> 31 != 0 ? 0xffffffffU : 0x80000000U) : 0;
}

/// The largest of these has the best score, and among equals the lowest id.
using Entry = unsigned long long;

__device__ inline Entry entryOf(float score, std::int64_t id) {
    return Entry{rankOf(score)} << 32 | ~static_cast<std::uint32_t>(id);
}

__device__ inline std::int32_t idOf(Entry entry) {
    return entry >> 32 == 0 ? -1 : static_cast<std::int32_t>(~static_cast<std::uint32_t>(entry));
}

}  // namespace keel::kernels
