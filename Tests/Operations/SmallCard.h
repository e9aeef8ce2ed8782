/// The GPU, passing for a lesser one. It imports, so what it includes must come before any other import.
#pragma once

#include <memory>

#include "Devices/Cuda/CudaQueue.h"
#include "Support/Checks.h"

import Keel.Test;

#if KEEL_HAS_CUDA
namespace keel::test {

/// It has two multiprocessors, so that small cases take the tiles and the long shares of large ones. The test runs
/// twice, with and without Hopper's features.
inline std::unique_ptr<IExecutionContext> smallCard() {
    auto context = contextOn(Cuda::id);
    auto& queue = detail::queueOf(*context);
    queue.multiprocessors = 2;
    if (GENERATE(false, true)) queue.overlapsKernels = false;
    return context;
}

inline std::unique_ptr<IExecutionContext> cardBeforeHopper() {
    auto context = contextOn(Cuda::id);
    detail::queueOf(*context).overlapsKernels = false;
    return context;
}

}  // namespace keel::test
#endif
