#pragma once

#include <string>

namespace keel::cli {

/// What each of the built-in families can do, for the help.
std::string tableOfFamilies();

}  // namespace keel::cli
