// The implicit GEMM with Hopper's wgmma, which runs while the threads start their next loads.

#include "Kernels/Convolution/ImplicitGemm.cuh"
#include "Kernels/Cuda/Cluster.cuh"
#include "Kernels/Cuda/WarpgroupProduct.cuh"

namespace keel::kernels::implicit {
namespace {

/// Unlike syncCluster, it orders the blocks' accesses to each other's memory.
__device__ void exchangeWithCluster() {
    asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
}

__device__ Floats<4> loadFrom(int block, const float4& place) {
    Floats<4> four;
    asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(four[0]), "=f"(four[1]), "=f"(four[2]), "=f"(four[3])
                 : "r"(addressIn(block, &place))
                 : "memory");
    return four;
}

struct Warpgroups {
    static constexpr bool isHopper = true;

    /// wgmma reads shared memory through the async proxy.
    __device__ static void publishCopies() { fenceAsyncProxy(); }

    template <class T, Tiling Tile, class Work>
    __device__ static void multiply(float (&sums)[Tile.features / 2], Stage<T, Tile>& stage, Work meanwhile) {
        const SharedMatrix x{&stage.x};
        const SharedMatrix filters{&stage.filters};
        const int row = uniform(threadIdx.x / warpgroupThreads) * 64;
        startProducts(sums, [&] {
#pragma unroll
            for (int k = 0; k < stepDepth; k += 16) multiplyTransposed<T, true>(sums, x.at(row, k), filters.at(0, k));
        });
        meanwhile();
        awaitProducts<0>(sums);
    }

    /// The split-K reduction. An owner adds the other blocks' sums to its own, in a fixed order.
    template <class T, Tiling Tile>
    __device__ static void addSplits(Sums<T, Tile.features>& sums, Parked<Tile>& parked, int split, int splits,
                                     bool isOwner) {
        if (!isOwner) sums.park(parked);
        exchangeWithCluster();
#pragma unroll
        for (int other = 1; other < Tile.mostSplits; ++other) {
            if (!isOwner || other >= splits) break;
#pragma unroll
            for (int i = 0; i < sums.count; i += 4) {
                const Floats<4> four = loadFrom(split ^ other, parked[i / 4][threadIdx.x]);
#pragma unroll
                for (int j = 0; j < 4; ++j) sums.values[i + j] += four[j];
            }
        }
        exchangeWithCluster();  // No block may end while another reads it.
    }
};

}  // namespace

void launchOnWarpgroups(const CudaQueue& queue, const ConvolutionProblem& problem, const Choice& choice) {
    launchOn<Warpgroups>(queue, problem, choice);
}

}  // namespace keel::kernels::implicit
