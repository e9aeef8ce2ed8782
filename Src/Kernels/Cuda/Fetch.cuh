#pragma once

#include <cstdint>

#include "Kernels/Cuda/TensorCores.cuh"

// Asynchronous copies to shared memory (cp.async), and L2 prefetches. The copies take no L2 eviction hint, which some
// versions of ptxas miscompile.
namespace keel::kernels {

inline constexpr int cacheLineBytes = 128;

/// A hint, so it is safe on memory that an earlier kernel is still writing.
__device__ inline void prefetchToL2(const void* address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ inline void prefetchToL1(const void* address) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

/// Starts a 16-byte copy to shared memory. If the source is not valid it is not read, and zeros arrive.
__device__ inline void copyToShared(void* to, const void* from, bool valid) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(sharedAddress(to)), "l"(from),
                 "r"(valid ? 16 : 0)
                 : "memory");
}

/// copyToShared for four bytes.
__device__ inline void copyWordToShared(void* to, const void* from, bool valid) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(sharedAddress(to)), "l"(from), "r"(valid ? 4 : 0)
                 : "memory");
}

/// Makes a group of this thread's copies since the last group, even if there are none.
__device__ inline void closeCopyGroup() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

inline constexpr int maxOpenCopyGroups = 6;

/// Waits for all of this thread's groups but the newest `allowed`, which the instruction wants as a constant.
template <int Most = maxOpenCopyGroups - 1>
__device__ void awaitCopyGroups(int allowed) {
    if constexpr (Most > 0) {
        if (allowed < Most) return awaitCopyGroups<Most - 1>(allowed);
    }
    asm volatile("cp.async.wait_group %0;" ::"n"(Most) : "memory");
}

/// Waits for the whole block's copies.
__device__ inline void awaitSharedCopies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

}  // namespace keel::kernels
