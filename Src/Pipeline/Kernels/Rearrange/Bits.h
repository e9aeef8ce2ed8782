#pragma once

#include <cstdint>
#include <cstring>

#include "Pipeline/Kernels/Batch/Elements.h"

// Elements that are only moved need no type but their size.
namespace keel::kernels {

/// Calls body(T{}) with the unsigned integer of the type's size.
template <class Body>
void withBitsOf(DType type, const Body& body) {
    // NOLINTBEGIN(bugprone-branch-clone): each passes another type.
    switch (sizeOf(type)) {
        case 1: return body(std::uint8_t{});
        case 2: return body(std::uint16_t{});
        case 4: return body(std::uint32_t{});
        default: return body(std::uint64_t{});
    }
    // NOLINTEND(bugprone-branch-clone)
}

/// The element whose bits these begin with.
template <class T>
KEEL_HOST_DEVICE T elementOfBits(std::uint64_t bits) {
    T element;
    memcpy(&element, &bits, sizeof element);
    return element;
}

}  // namespace keel::kernels
