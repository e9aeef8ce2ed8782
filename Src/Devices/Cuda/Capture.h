#pragma once

#include <functional>

#include "Devices/Cuda/Runtime.h"

namespace keel {

using OwnedGraph = Owned<cudaGraph_t, cudaGraphDestroy>;

/// Stream capture: makes a CUDA graph of what `work` enqueues on the stream that it is given. Null means that CUDA
/// cancelled the capture. The device must be current.
OwnedGraph capture(int device, const std::function<void(cudaStream_t)>& work);

}  // namespace keel
