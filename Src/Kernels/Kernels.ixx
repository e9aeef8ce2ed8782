/// Keel's own kernels, for its operations. Not part of the public interface.
module;

#include <stdexcept>  // Without it, clang-tidy 20 crashes on this unit.

export module Keel.Kernels;

import Keel.Devices;

export namespace keel::kernels {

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
