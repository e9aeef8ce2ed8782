#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "Compute/Arithmetic.h"

// A number and its index in one integer, so that a maximum finds both.
namespace keel::kernels {

/// An integer that orders as the float does. NaN is above all, and none is zero.
KEEL_HOST_DEVICE inline std::uint32_t orderOf(float value) {
    const float number = value + 0.0F;  // The sum joins the two zeros.
    std::uint32_t bits = 0;
    memcpy(&bits, &number, sizeof bits);
    return std::isnan(value) ? 0xffffffffU : bits ^ (bits >> 31 != 0 ? 0xffffffffU : 0x80000000U);
}

/// The largest of these has the largest number, and among equals the lowest index.
using TopKey = unsigned long long;

KEEL_HOST_DEVICE inline TopKey topKeyOf(float value, std::int64_t index) {
    return TopKey{orderOf(value)} << 32 | ~static_cast<std::uint32_t>(index);
}

KEEL_HOST_DEVICE inline std::uint32_t indexOfKey(TopKey key) {
    return ~static_cast<std::uint32_t>(key);
}

}  // namespace keel::kernels
