#pragma once

#include <hwy/base.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "Compute/Tensor.h"

namespace keel {

/// Fills `numbers` from `read`, which writes as many elements of a floating type to the host bytes that it is given.
template <class Read>
void readWidened(DType type, std::span<float> numbers, const Read& read) {
    if (type == DType::F32) return read(std::as_writable_bytes(numbers));
    std::vector<std::uint16_t> narrow(numbers.size());
    read(std::as_writable_bytes(std::span{narrow}));
    std::ranges::transform(narrow, numbers.begin(), [type](const std::uint16_t& bits) {
        return type == DType::F16 ? hwy::F32FromF16Mem(&bits) : hwy::F32FromBF16Mem(&bits);
    });
}

}  // namespace keel
