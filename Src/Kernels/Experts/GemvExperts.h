#pragma once

#include "Kernels/Experts/Experts.h"

// The two kernels of a FewRowExpertsProblem, each for matrices that are not quantized.
namespace keel::kernels {

void launchGateUpGemv(const CudaQueue& queue, const FewRowExpertsProblem& problem);
void launchDownGemv(const CudaQueue& queue, const FewRowExpertsProblem& problem);

}  // namespace keel::kernels
