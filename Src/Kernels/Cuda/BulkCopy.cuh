#pragma once

#include "Kernels/Cuda/Fetch.cuh"

// Bulk copies by the Tensor Memory Accelerator (TMA) of Hopper and later cards, and the mbarriers that track them. Use
// them only where hasBulkCopy.
namespace keel::kernels {

#if __CUDA_ARCH__ >= 900
inline constexpr bool hasBulkCopy = true;
#else
inline constexpr bool hasBulkCopy = false;
#endif

/// An mbarrier. A phase ends once its arrivals, and the bytes announced with them (expect_tx), are all in.
class Barrier {
public:
    __device__ void initialise(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(sharedAddress(this)), "r"(arrivals) : "memory");
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }

    __device__ void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(sharedAddress(this)) : "memory");
    }

    __device__ void arriveExpecting(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(sharedAddress(this)), "r"(bytes)
                     : "memory");
    }

    /// Phases alternate in parity. The one before the first is odd, and counts as ended.
    __device__ void awaitPhase(unsigned parity) {
        asm volatile(
            "{ .reg .pred ended;\n"
            "retry: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
            "@!ended bra retry; }" ::"r"(sharedAddress(this)),
            "r"(parity)
            : "memory");
    }

private:
    std::uint64_t state_;
};

/// The full and empty mbarriers of a ring buffer in shared memory. Writers and readers each count their items.
template <int Slots>
class Ring {
public:
    __device__ void initialise(int writers, int readers) {
        for (Barrier& barrier : filled_) barrier.initialise(writers);
        for (Barrier& barrier : drained_) barrier.initialise(readers);
    }

    __device__ static unsigned slotOf(unsigned item) { return item % Slots; }

    /// Waits for room, and gives the barrier on which the writers then arrive.
    __device__ Barrier& claim(unsigned item) {
        drained_[slotOf(item)].awaitPhase((item / Slots + 1) % 2);
        return arrivalOf(item);
    }
    __device__ Barrier& arrivalOf(unsigned item) { return filled_[slotOf(item)]; }
    __device__ void await(unsigned item) { arrivalOf(item).awaitPhase(item / Slots % 2); }
    __device__ void release(unsigned item) { departureOf(item).arrive(); }

protected:
    __device__ Barrier& departureOf(unsigned item) { return drained_[slotOf(item)]; }

private:
    Barrier filled_[Slots];
    Barrier drained_[Slots];
};

/// TMA and wgmma reach shared memory by a path of their own, the async proxy. A thread that has itself read or written
/// some calls this before it lets either of them go there.
__device__ inline void fenceAsyncProxy() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// True in one lane of a whole warp. Unlike a test of the lane's index, it lets a copy be issued without a loop.
__device__ inline bool isElected() {
    int elected;
    asm volatile("{ .reg .pred won; elect.sync _|won, 0xffffffff; selp.b32 %0, 1, 0, won; }" : "=r"(elected));
    return elected != 0;
}

/// For weights, which are read once and so should be the first to leave L2.
__device__ inline std::uint64_t readOncePolicy() {
    std::uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

/// Starts a TMA copy of weights to shared memory, whose bytes the barrier expects. The addresses and the size are
/// multiples of 16.
__device__ inline void streamInBulk(void* to, const void* from, int bytes, Barrier& arrival) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
            "r"(sharedAddress(to)),
        "l"(from), "r"(bytes), "r"(sharedAddress(&arrival)), "l"(readOncePolicy())
        : "memory");
}

}  // namespace keel::kernels
