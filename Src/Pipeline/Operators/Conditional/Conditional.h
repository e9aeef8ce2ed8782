#pragma once

#include <array>
#include <cstddef>
#include <string_view>
#include <vector>

#include "Compute/TensorListView.h"

// DALI turns an `if` into a split of each batch that its branches read, and a merge of each that they write.
namespace keel::pipeline {

inline constexpr std::string_view splitType = "_conditional__Split";
inline constexpr std::string_view mergeType = "_conditional__Merge";

/// The samples for which a condition is true, and then those for which it is false. Refuses all but scalars.
std::array<std::vector<std::size_t>, 2> sidesOf(const TensorListView& condition);

}  // namespace keel::pipeline
