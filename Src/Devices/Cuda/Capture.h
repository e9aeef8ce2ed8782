#pragma once

#include <functional>

#include "Devices/Cuda/GreenContext.h"
#include "Devices/Cuda/Runtime.h"

namespace keel {

using OwnedGraph = Owned<cudaGraph_t, cudaGraphDestroy>;

/// Stream capture: makes a CUDA graph of what `work` enqueues on the stream that it is given, to be run on
/// `replaying`. Null means that CUDA refused or cancelled the capture. The device must be current. Without a
/// lease, it uses no green context but the caller's.
OwnedGraph capture(int device, cudaStream_t replaying, GreenLease* lease,
                   const std::function<void(cudaStream_t)>& work);

}  // namespace keel
