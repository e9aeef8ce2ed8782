#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace keel::tuning {

struct LossPoint {
    double step = 0;
    double loss = 0;
};

/// As SVG. Losses that are not finite are left out, and a long run's are averaged.
std::string drawLosses(std::vector<LossPoint> training, std::vector<LossPoint> validation, std::int64_t steps);

}  // namespace keel::tuning
