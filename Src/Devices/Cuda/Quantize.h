#pragma once

#include "Compute/QuantizedMatrix.h"
#include "Devices/Cuda/CudaQueue.h"

namespace keel {

void enqueueQuantization(const CudaQueue& queue, const RowsToQuantize& task);

}  // namespace keel
