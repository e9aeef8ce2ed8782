#pragma once

#include <cstdint>

namespace keel::pipeline {

/// Some places along an axis, which may lie past either of its ends.
struct Interval {
    std::int64_t start = 0;
    std::int64_t extent = 0;

    std::int64_t end() const noexcept { return start + extent; }
    bool liesWithin(std::int64_t whole) const noexcept { return start >= 0 && end() <= whole; }
};

}  // namespace keel::pipeline
