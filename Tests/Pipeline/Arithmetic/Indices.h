#pragma once

#include <cstdint>

#include "Compute/Tensor.h"

namespace keel::test {

/// Which element of a smaller tensor NumPy's broadcasting gives to this element of a whole one.
inline std::int64_t broadcastIndex(const TensorShape& smaller, const TensorShape& whole, std::int64_t element) {
    std::int64_t index = 0;
    std::int64_t stride = 1;
    for (int fromEnd = 1; fromEnd <= smaller.rank(); ++fromEnd) {
        const std::int64_t extent = smaller[smaller.rank() - fromEnd];
        index += element % extent * stride;
        stride *= extent;
        element /= whole[whole.rank() - fromEnd];
    }
    return index;
}

}  // namespace keel::test
