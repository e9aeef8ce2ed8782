#pragma once

#include <cstddef>
#include <span>

#include "Devices/Cuda/CudaQueue.h"

namespace keel {

/// Sends bytes as kernel arguments, which CUDA copies at the launch and a graph keeps.
void enqueueUploadByValue(const CudaQueue& queue, void* to, std::span<const std::byte> from);

}  // namespace keel
