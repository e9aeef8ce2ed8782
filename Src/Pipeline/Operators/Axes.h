#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "Compute/TensorListView.h"

// How operators read layouts, and the arguments that pick or size axes. Every refusal is a std::invalid_argument.
namespace keel::pipeline {

/// The place of a letter in a layout, or -1.
inline int axisOf(std::string_view layout, char letter) noexcept {
    return static_cast<int>(layout.find(letter));
}

/// The batch's layout, which must have H and W. Without one it is taken from the rank: HW, HWC, `ofRankFour` or FDHWC.
std::string imageLayoutOf(const TensorListView& batch, std::string_view ofRankFour);

/// What the argument `axes` picks. Negative ones count from the end.
std::vector<int> numberedAxes(std::span<const std::int64_t> numbers, int rank);
/// What the argument `axis_names` picks.
std::vector<int> namedAxes(std::string_view letters, std::string_view layout);

/// The values of an argument that is as large as an extent at most.
std::vector<std::int64_t> wholeNumbers(std::string_view name, const std::vector<double>& values);

}  // namespace keel::pipeline
