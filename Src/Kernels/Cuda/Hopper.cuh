#pragma once

#include <cuda.h>

#include <cstdint>

#include "Kernels/Cuda/BulkCopy.cuh"
#include "Kernels/Cuda/TensorCores.cuh"

// The asynchronous instructions of sm_90a: TMA (bulk tensor copies), and the shared memory that it fills for wgmma.
namespace keel::kernels {

inline constexpr int warpgroupWarps = 4;
inline constexpr int warpgroupThreads = warpgroupWarps * warpLanes;

/// A value that the lanes agree on. Saying so lets the compiler keep it in a uniform register.
__device__ inline int uniform(int value) {
    return __shfl_sync(wholeWarp, value, 0);
}

/// A whole warpgroup gives registers up, so that another can claim them.
template <int Kept>
__device__ void yieldRegisters() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Kept));
}

template <int Wanted>
__device__ void claimRegisters() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Wanted));
}

/// A panel has rows of 128 bytes, in the 128-byte swizzle that TMA writes and wgmma reads.
inline constexpr int panelWidth = 64;

template <class T, int Rows>
struct alignas(1024) Panel {
    T rows[Rows][panelWidth];
};

/// Starts a TMA copy of a box of a 3D tensor. What lies outside the tensor is not read, and arrives as zeros.
__device__ inline void copyBox(void* to, const CUtensorMap& from, int3 corner, Barrier& arrived) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::
            "r"(sharedAddress(to)),
        "l"(&from), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(sharedAddress(&arrived))
        : "memory");
}

/// The same, under an L2 eviction policy.
__device__ inline void copyBox(void* to, const CUtensorMap& from, int3 corner, Barrier& arrived, std::uint64_t policy) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(sharedAddress(to)),
        "l"(&from), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(sharedAddress(&arrived)), "l"(policy)
        : "memory");
}

/// The same, multicast to this place in both blocks of a cluster of two, whose barriers each expect the bytes.
__device__ inline void copyBoxToPair(void* to, const CUtensorMap& from, int3 corner, Barrier& arrived) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
        "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(sharedAddress(to)),
        "l"(&from), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(sharedAddress(&arrived)), "h"(std::uint16_t{3})
        : "memory");
}

/// Makes the wgmma matrix descriptors for a run of panels.
class SharedMatrix {
public:
    template <class T, int Rows>
    __device__ explicit SharedMatrix(const Panel<T, Rows>* panels)
        : place_(sharedAddress(panels) / 16 | sizeof *panels / 16 << 16), panelUnits_(sizeof *panels / 16) {}

    /// The descriptor of the part from this row and column on.
    __device__ std::uint64_t at(int row, int column) const {
        constexpr std::uint64_t swizzled = std::uint64_t{1} << 62;
        constexpr std::uint64_t eightRows = std::uint64_t{1024 / 16} << 32;
        return swizzled | eightRows | (place_ + column / panelWidth * panelUnits_ + row * 8 + column % panelWidth / 8);
    }

private:
    std::uint32_t place_;  ///< The address and the step between panels, in units of 16 bytes.
    std::uint32_t panelUnits_;
};

/// The reverse of loadMatrices.
template <bool Transposed = false>
__device__ void storeMatrices(void* row, const uint4& m) {
#define KEEL_STORE(modifier)                                                      \
    asm volatile("stmatrix.sync.aligned.m8n8.x4" modifier                         \
                 ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(sharedAddress(row)), \
                 "r"(m.x), "r"(m.y), "r"(m.z), "r"(m.w)                           \
                 : "memory")
    if constexpr (Transposed) {
        KEEL_STORE(".trans");
    } else {
        KEEL_STORE("");
    }
#undef KEEL_STORE
}

}  // namespace keel::kernels
