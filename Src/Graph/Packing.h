#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace keel {

/// From one step to another, both included.
struct Steps {
    std::size_t first = 0;
    std::size_t last = 0;
};

/// Bytes, and when they are needed. A value that is recomputed needs them twice, at one offset.
struct Lifetime {
    std::size_t bytes = 0;
    std::vector<Steps> steps;
};

struct Packing {
    std::vector<std::size_t> offsets;
    std::size_t bytes = 0;
};

/// Gives each lifetime an offset, such that no two that are live together overlap. Offsets are sums of the sizes, so
/// they keep any alignment that the sizes share.
Packing pack(std::span<const Lifetime> lifetimes);

}  // namespace keel
