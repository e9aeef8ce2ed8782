#pragma once

#include "Kernels/Linear/Linear.h"

namespace keel::kernels {

/// For a problem that fitsFewRowKernel accepts, whose x, weight and norm parameters start on 16 bytes.
void launchFewRows(const CudaQueue& queue, const LinearProblem& problem);

}  // namespace keel::kernels
