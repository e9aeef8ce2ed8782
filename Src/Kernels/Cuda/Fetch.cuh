#pragma once

#include <cstdint>

#include "Kernels/Cuda/TensorCores.cuh"

// Loads that do not hold a thread up, or that spare the caches.
namespace keel::kernels {

/// For weights, which are read once and never written meanwhile.
__device__ inline uint4 loadStreaming(const uint4* from) {
    uint4 v;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(from));
    return v;
}

inline constexpr int cacheLineBytes = 128;

/// A hint, so it is safe on memory that an earlier kernel is still writing.
__device__ inline void prefetchToL2(const void* address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// Starts a 16-byte copy to shared memory. If the source is not valid it is not read, and zeros arrive.
__device__ inline void copyToShared(void* to, const void* from, bool valid) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(sharedAddress(to)), "l"(from),
                 "r"(valid ? 16 : 0)
                 : "memory");
}

/// Waits for the whole block's copies.
__device__ inline void awaitSharedCopies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

}  // namespace keel::kernels
