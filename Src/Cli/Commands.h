#pragma once

#include "Cli/Arguments.h"

namespace keel::cli {

/// Throws if the input is bad or the work fails.
void runCommand(const Arguments& arguments);

// The commands that run a model.

void generate(const Arguments& arguments);
void score(const Arguments& arguments);
void embed(const Arguments& arguments);
void classify(const Arguments& arguments);
void rerank(const Arguments& arguments);

}  // namespace keel::cli
