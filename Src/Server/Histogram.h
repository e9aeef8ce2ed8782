#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace keel::server {

/// Of durations, in seconds.
struct Histogram {
    static constexpr std::array bounds{0.005, 0.01, 0.025, 0.05, 0.1,  0.25, 0.5,
                                       1.0,   2.5,  5.0,   10.0, 30.0, 60.0, 300.0};

    void add(double seconds) noexcept {
        ++counts[std::ranges::lower_bound(bounds, seconds) - bounds.begin()];
        sum += seconds;
    }

    std::array<std::int64_t, bounds.size() + 1> counts{};  ///< The last is for those past every bound.
    double sum = 0;
};

}  // namespace keel::server
