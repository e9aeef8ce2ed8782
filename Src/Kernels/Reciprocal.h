#pragma once

#include <bit>
#include <cstdint>

#include "Compute/Arithmetic.h"

namespace keel::kernels {

/// Fast division of numbers below 2^31 by a fixed divisor, with a magic-number multiplication and a shift.
class Reciprocal {
public:
    Reciprocal() = default;
    explicit Reciprocal(std::int64_t divisor)
        : shift_(std::bit_width(static_cast<std::uint32_t>(divisor - 1))),
          multiplier_(static_cast<std::uint32_t>((((std::int64_t{1} << shift_) - divisor) << 32) / divisor + 1)) {}

    KEEL_HOST_DEVICE int quotientOf(std::uint32_t number) const {
#ifdef __CUDA_ARCH__
        const std::uint32_t high = __umulhi(number, multiplier_);
#else
        const auto high = static_cast<std::uint32_t>(std::uint64_t{number} * multiplier_ >> 32);
#endif
        return static_cast<int>((high + number) >> shift_);
    }

private:
    std::uint32_t shift_ = 0;
    std::uint32_t multiplier_ = 1;
};

}  // namespace keel::kernels
