#pragma once

#include <format>
#include <string>
#include <string_view>

namespace keel {

std::string formatErased(std::string_view pattern, std::format_args arguments);

/// std::format, compiled once. Called directly, it doubles the time that a unit takes to build.
template <class... Arguments>
std::string formatted(std::format_string<Arguments...> pattern, Arguments&&... arguments) {
    return formatErased(pattern.get(), std::make_format_args(arguments...));
}

}  // namespace keel
