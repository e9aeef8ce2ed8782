/// Keel's own kernels, for its operations. Not part of the public interface.
module;

#include "Kernels/Attention/Attention.h"
#include "Kernels/Gather/Gather.h"
#include "Kernels/Linear/Linear.h"
#include "Kernels/Norm/Norm.h"
#include "Kernels/Pointwise/Pointwise.h"
#include "Kernels/Sampling/Sampling.h"
#include "Kernels/Softmax/Softmax.h"

export module Keel.Kernels;

import Keel.Devices;

export namespace keel::kernels {

using kernels::launch;

/// Enqueues a problem from one of the kernel headers on whichever device the context has.
template <class Problem>
void run(IExecutionContext& context, const Problem& problem) {
#if KEEL_HAS_CUDA
    if (context.getDeviceId().type == DeviceType::Cuda) {
        return launch(dynamic_cast<CudaExecutionContext&>(context).getQueue(), problem);
    }
#endif
    launch(dynamic_cast<CpuExecutionContext&>(context).getThreads(), problem);
}

}  // namespace keel::kernels
