#pragma once

#include <bit>
#include <cstdint>

namespace keel::kernels {

/// Divides numbers below 2^31 with a multiplication.
class Reciprocal {
public:
    explicit Reciprocal(std::int64_t divisor)
        : shift_(std::bit_width(static_cast<std::uint32_t>(divisor - 1))),
          multiplier_(static_cast<std::uint32_t>((((std::int64_t{1} << shift_) - divisor) << 32) / divisor + 1)) {}

    __device__ int quotientOf(int number) const { return (__umulhi(number, multiplier_) + number) >> shift_; }

private:
    std::uint32_t shift_;
    std::uint32_t multiplier_;
};

}  // namespace keel::kernels
