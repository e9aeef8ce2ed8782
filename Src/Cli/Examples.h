#pragma once

#include <string>
#include <string_view>

namespace keel::cli {

/// What --help ends with. With no command, the first example of each of the main ones.
std::string examplesOf(std::string_view command);

}  // namespace keel::cli
