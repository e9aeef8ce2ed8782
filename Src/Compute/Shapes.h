#pragma once

#include <cstdint>
#include <vector>

#include "Compute/Tensor.h"

namespace keel {

inline TensorShape withExtent(const TensorShape& shape, int axis, std::int64_t extent) {
    std::vector extents(shape.extents().begin(), shape.extents().end());
    extents[axis] = extent;
    return TensorShape{extents};
}

}  // namespace keel
