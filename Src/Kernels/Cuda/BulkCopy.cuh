#pragma once

#include "Kernels/Cuda/Fetch.cuh"

// The copy engine of Hopper and later cards, for plain runs of bytes. Before those, these do nothing.
namespace keel::kernels {

#if __CUDA_ARCH__ >= 900
inline constexpr bool hasBulkCopy = true;
#else
inline constexpr bool hasBulkCopy = false;
#endif

/// Counts the bytes that arrive in shared memory. It is used in laps: so many copies make a lap, and any thread may
/// await one.
struct BulkArrival {
    std::uint64_t state;

    /// A barrier must follow.
    __device__ void initialise(int copies) {
        if constexpr (hasBulkCopy) {
            asm volatile("mbarrier.init.shared.b64 [%0], %1; fence.proxy.async.shared::cta;" ::"r"(sharedAddress(this)),
                         "r"(copies)
                         : "memory");
        }
    }

    __device__ void expect(int bytes) {
        if constexpr (hasBulkCopy) {
            asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(sharedAddress(this)), "r"(bytes)
                         : "memory");
        }
    }

    __device__ void await(int lapParity) const {
        if constexpr (hasBulkCopy) {
            for (int done = 0; done == 0;) {
                asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                             : "=r"(done)
                             : "r"(sharedAddress(this)), "r"(lapParity)
                             : "memory");
            }
        }
    }
};

/// Starts a copy of weights to shared memory. Addresses and size are multiples of 16.
__device__ inline void streamInBulk(void* to, const void* from, int bytes, BulkArrival& arrival) {
    arrival.expect(bytes);
    if constexpr (hasBulkCopy) {
        asm volatile(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], "
            "%4;" ::"r"(sharedAddress(to)),
            "l"(from), "r"(bytes), "r"(sharedAddress(&arrival)), "l"(readOncePolicy())
            : "memory");
    }
}

}  // namespace keel::kernels
