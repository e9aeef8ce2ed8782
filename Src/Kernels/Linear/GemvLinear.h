#pragma once

#include "Kernels/Linear/Linear.h"

namespace keel::kernels {

/// The special case of launchFewRows for one row and weights of 16 or 8 bits. Returns false, having done nothing, for
/// any other problem, or if the row is too long for a block's registers.
bool tryGemv(const CudaQueue& queue, const LinearProblem& problem);

}  // namespace keel::kernels
