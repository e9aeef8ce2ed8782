#pragma once

#include "Compute/Conversion.h"
#include "Compute/ThreadPool.h"

namespace keel::cpu {

/// Rounds to nearest, ties to even. Both types must be floating.
void convert(ThreadPool& threads, const Conversion& conversion);

}  // namespace keel::cpu
