#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "Compute/Arithmetic.h"

namespace keel::kernels {

/// A job that copies a dense tensor to its columns of a wider one. An item is as many bytes as alignment allows.
struct JoinedPart {
    static constexpr int itemsPerThread = 8;

    const std::byte* from;
    std::byte* to;
    int itemBytes;
    std::int64_t items;
    std::int64_t rowItems;
    std::int64_t gapBytes;  ///< Between the end of a row and the next one's beginning.

    JoinedPart(const std::byte* source, std::byte* target, std::int64_t rows, std::int64_t rowBytes, std::int64_t pitch)
        : from(source), to(target), gapBytes(pitch - rowBytes) {
        const std::uintptr_t offsets =
            reinterpret_cast<std::uintptr_t>(from) | reinterpret_cast<std::uintptr_t>(to) | rowBytes | pitch | 16;
        itemBytes = static_cast<int>(offsets & -offsets);
        rowItems = rowBytes / itemBytes;
        items = rows * rowItems;
    }

    KEEL_HOST_DEVICE void operator()(std::int64_t item) const {
        const std::byte* const source = from + item * itemBytes;
        std::byte* const target = to + item * itemBytes + (rowItems == items ? 0 : item / rowItems * gapBytes);
        switch (itemBytes) {
            case 1: return copy<1>(target, source);
            case 2: return copy<2>(target, source);
            case 4: return copy<4>(target, source);
            case 8: return copy<8>(target, source);
            default: return copy<16>(target, source);
        }
    }

private:
    template <int Bytes>
    KEEL_HOST_DEVICE static void copy(std::byte* target, const std::byte* source) {
        memcpy(__builtin_assume_aligned(target, Bytes), __builtin_assume_aligned(source, Bytes), Bytes);
    }
};

}  // namespace keel::kernels
