/// Keel's own kernels, for its operations. Not part of the public interface.
export module Keel.Kernels;

import Keel.Devices;

export namespace keel::kernels {

/// Enqueues a problem from one of the kernel headers on whichever device the context has.
template <class Problem>
void run(IExecutionContext& context, const Problem& problem) {
#if KEEL_HAS_CUDA
    if (context.getDeviceId().type == DeviceType::Cuda) {
        return launch(detail::queueOf(context), problem);
    }
#endif
    launch(dynamic_cast<CpuExecutionContext&>(context).getThreads(), problem);
}

}  // namespace keel::kernels
