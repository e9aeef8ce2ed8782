#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "Kernels/Batch/Elements.h"

// Stand-ins that spare the kernels an instantiation for each pair of types.
namespace keel::kernels {

/// One of four types that holds every T exactly, so that converting by way of it changes no result.
template <class T>
using CarrierOf = std::conditional_t<sizeof(T) <= 2, float,
                                     std::conditional_t<std::is_integral_v<T> && sizeof(T) == 4, std::int64_t, T>>;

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
