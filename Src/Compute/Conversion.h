#pragma once

#include <cstdint>

#include "Compute/Tensor.h"

namespace keel {

/// A dense matrix copied between floating types into a strided place, which may transpose it.
struct Conversion {
    const void* from = nullptr;
    DType fromType = DType::F32;
    std::int64_t rows = 0;
    std::int64_t columns = 0;
    void* to = nullptr;
    DType toType = DType::F32;
    std::int64_t toRowStride = 0;  ///< In elements.
    std::int64_t toColumnStride = 1;
};

}  // namespace keel
