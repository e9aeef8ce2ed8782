#pragma once

#include <cstddef>
#include <cstdint>

namespace keel {

/// Every buffer, and every tensor in a plan, starts at a multiple of this.
inline constexpr std::size_t bufferAlignment = 256;

/// For the CPU device, all four are ordinary memory.
enum class MemoryKind : std::uint8_t {
    Device,   ///< Where kernels work.
    Pinned,   ///< Page-locked host memory, which the device can copy to and from while the host goes on.
    Host,     ///< Ordinary memory, for the host alone.
    Managed,  ///< Unified memory, which migrates to the host or the device, whichever touches it.
};

inline constexpr std::size_t memoryKinds = 4;

}  // namespace keel
