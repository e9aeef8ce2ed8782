// A warpgroup reads each second operand from shared memory once, where its warps would read it four times.
#include "Kernels/Cuda/WarpgroupProduct.cuh"
#include "Kernels/DeltaNet/ScanKernels.cuh"

namespace keel::kernels {
namespace {

struct WarpgroupProducts {
    template <class F, Layout Of, int Columns, int Depth>
    __device__ static void start(BlockSums (&sums)[Columns], const uint4 (&left)[Depth], const TilePanel* right) {
        const SharedMatrix matrix{right};
        startProducts(flat(sums), [&] {
#pragma unroll
            for (int depth = 0; depth < Depth; ++depth) {
                const int first = depth * blockSide;
                multiplyAdd<F, isTransposed<Of>>(flat(sums), left[depth],
                                                 isTransposed<Of> ? matrix.at(0, first) : matrix.at(first, 0));
            }
        });
    }

    template <int Later, int Columns>
    __device__ static void await(BlockSums (&sums)[Columns]) {
        awaitProducts<Later>(flat(sums));
    }

    __device__ static void share() { fenceAsyncProxy(); }

private:
    template <int Columns>
    __device__ static auto& flat(BlockSums (&sums)[Columns]) {
        return reinterpret_cast<float (&)[Columns * 8]>(sums);
    }
};

}  // namespace

void scanOnWarpgroups(const CudaQueue& queue, const ScanProblem& problem) {
    launchScan<WarpgroupProducts>(queue, problem);
}

}  // namespace keel::kernels
