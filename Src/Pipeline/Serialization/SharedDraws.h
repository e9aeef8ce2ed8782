#pragma once

#include <string_view>

namespace keel::pipeline {

/// An integer argument: the index of an earlier operator, whose random draws this one repeats. DALI turns one call on
/// several inputs, such as an image and its mask, into several operators with one logical id, and they draw alike.
inline constexpr std::string_view drawsOfArgument = "_draws_of";

}  // namespace keel::pipeline
