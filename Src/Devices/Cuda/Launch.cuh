#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <stdexcept>

#include "Devices/Cuda/CudaQueue.h"
#include "Devices/Cuda/Runtime.h"

// From Hopper on, kernels use programmatic dependent launch (PDL): one may start while its predecessor still runs. CUDA
// shows it that kernel's writes only once it has waited, even if that kernel never triggers. Three rules keep this
// safe:
//
// - A kernel waits before it writes, and before it reads anything but weights, positions, offsets, page tables and
//   caches. Those are its early reads.
// - A kernel triggers its successor only after it has waited, so at most two run together. One that appends to a cache
//   also fences first, unless a second kernel of the same operation follows it. A kernel may trigger at once only if
//   its successor belongs to the same operation and reads no cache early, or if every append is already complete.
// - After any other work that may write what is read early, the next kernel is launched without PDL, and so starts when
//   that work is complete. That is all of an application's work, and Keel's kernels that say `feedsEarlyReads`.
namespace keel {

inline constexpr int warpLanes = 32;

/// Returns once the kernel before has ended, and its writes can be seen.
__device__ inline void pdlWait() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Lets the next kernel start, once every block has said so or ended.
__device__ inline void pdlTrigger() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// The first line of a kernel that has nothing to fetch early.
__device__ inline void pdlWaitAndTrigger() {
    pdlWait();
    pdlTrigger();
}

struct LaunchShape {
    std::int64_t blocks = 0;
    int threads = 0;
    std::size_t sharedBytes = 0;
    /// Two kernels can share a multiprocessor only if they have the same carveout of L1 cache and shared memory.
    bool sharesMultiprocessor = false;
    /// Whether the kernel may write weights, positions, offsets or page tables.
    bool feedsEarlyReads = false;
    int clusterBlocks = 1;  ///< For a kernel that does not fix the size of its clusters.
};

template <class... Parameters, class... Arguments>
void launchKernel(const CudaQueue& queue, void (*kernel)(Parameters...), const LaunchShape& shape,
                  const Arguments&... arguments) {
    constexpr std::size_t sharedByDefault = 40 << 10;  // 48 KiB, less room for a kernel's static arrays.
    constexpr std::size_t staticAllowance = 1 << 10;

    if (shape.blocks == 0) return;
    if (shape.blocks > INT32_MAX) throw std::invalid_argument("a kernel needs more than 2^31 blocks");
    if (shape.sharedBytes > sharedByDefault) {
        // The limit is the process's, so it is kept alike for launches of different sizes on other threads.
        const auto limit =
            static_cast<int>(std::max(shape.sharedBytes + staticAllowance, queue.sharedBytesLimit) - staticAllowance);
        checkCuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit),
                  "raising a kernel's shared memory");
    }
    if (shape.sharesMultiprocessor && queue.overlapsKernels) {
        checkCuda(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                       cudaSharedmemCarveoutMaxShared),
                  "setting a kernel's shared memory");
    }
    cudaLaunchAttribute attributes[2]{};
    unsigned count = 0;
    if (queue.overlapsKernels && queue.allowsEarlyReads) {
        attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (shape.clusterBlocks > 1) {
        attributes[count].id = cudaLaunchAttributeClusterDimension;
        attributes[count++].val.clusterDim = {static_cast<unsigned>(shape.clusterBlocks), 1, 1};
    }
    const cudaLaunchConfig_t config{.gridDim = static_cast<unsigned>(shape.blocks),
                                    .blockDim = static_cast<unsigned>(shape.threads),
                                    .dynamicSmemBytes = shape.sharedBytes,
                                    .stream = queue.stream,
                                    .attrs = attributes,
                                    .numAttrs = count};
    checkCuda(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
    queue.allowsEarlyReads = !shape.feedsEarlyReads;
}

/// The index of this thread in its grid.
__device__ inline std::int64_t gridThread() {
    return std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

}  // namespace keel
