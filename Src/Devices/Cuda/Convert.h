#pragma once

#include "Compute/Conversion.h"
#include "Devices/Cuda/CudaQueue.h"

namespace keel {

/// Enqueues the conversion, mapping each value to value * scale + shift on the way.
void enqueueConversion(const CudaQueue& queue, const Conversion& conversion, float scale = 1, float shift = -0.0F);

/// The architecture that Keel's kernels were compiled for, as the current device runs them. Throws
/// std::runtime_error if this build has none that the device can run.
int loadedKernelArchitecture();

}  // namespace keel
