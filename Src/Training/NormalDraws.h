#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace keel {

/// An endless fp32 tensor of normally distributed numbers, each a function of the key and its place.
struct NormalDraws {
    /// Fills `bytes` with the tensor's, from `offset` on.
    void read(std::size_t offset, std::span<std::byte> bytes) const;

    std::uint64_t key = 0;
    float mean = 0;
    float deviation = 1;
};

}  // namespace keel
