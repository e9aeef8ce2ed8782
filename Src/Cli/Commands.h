#pragma once

#include "Cli/Arguments.h"

namespace keel::cli {

/// Throws if the input is bad or the work fails.
void runCommand(const Arguments& arguments);

}  // namespace keel::cli
