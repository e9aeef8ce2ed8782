#pragma once

#include <cstdint>

#include "Kernels/Cuda/BulkCopy.cuh"

// From Hopper on, the blocks of a thread block cluster run together and can reach each other's shared memory
// (distributed shared memory). A block must not end while another may still reach it.
namespace keel::kernels {

/// Waits for the cluster's threads that have not ended. It does not order their memory accesses.
__device__ inline void meetCluster() {
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

/// Waits for every thread of the cluster. Barriers that were initialised before it can then be used from any block.
__device__ inline void syncCluster() {
    __syncthreads();
    meetCluster();
}

/// Where a variable of this block's shared memory lies in another block of the cluster.
__device__ inline std::uint32_t addressIn(int block, const void* variable) {
    std::uint32_t address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(sharedAddress(variable)), "r"(block));
    return address;
}

/// Starts a store to another block, whose barrier expects the bytes.
__device__ inline void sendTo(int block, float4& place, const float4& value, Barrier& arrival) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
                     addressIn(block, &place)),
                 "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(addressIn(block, &arrival))
                 : "memory");
}

/// A Ring whose one writer in each block may fill the same slot of all the blocks by TMA multicast, and so waits for
/// all their readers. The readers are whole warps.
template <int Slots, int Blocks>
class ClusterRing : public Ring<Slots> {
public:
    __device__ void initialise(int readersInBlock) { Ring<Slots>::initialise(1, Blocks * readersInBlock); }

    __device__ void release(unsigned item) {
        if (laneIndex() >= Blocks) return;
        Barrier& drained = this->departureOf(item);
        if constexpr (Blocks == 1) return drained.arrive();
        asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(addressIn(laneIndex(), &drained)) : "memory");
    }

    /// The writer's last call. It keeps the block alive until the others have released all that it wrote.
    __device__ void close(unsigned items) {
        for (int slot = 0; Blocks > 1 && slot < Slots; ++slot) this->claim(items + slot);
    }
};

}  // namespace keel::kernels
