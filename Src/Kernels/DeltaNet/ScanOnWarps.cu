#include "Kernels/Cuda/TensorMap.cuh"
#include "Kernels/DeltaNet/ScanKernels.cuh"

namespace keel::kernels {
namespace {

struct WarpProducts {
    template <class F, Layout Of, int Columns, int Depth>
    __device__ static void start(BlockSums (&sums)[Columns], const uint4 (&left)[Depth], const TilePanel* right) {
        const int down = laneIndex() / (isTransposed<Of> ? 16 : 8) % 2 * 8 + laneIndex() % 8;
        const int across = laneIndex() / (isTransposed<Of> ? 8 : 16) % 2 * 8;
#pragma unroll
        for (int depth = 0; depth < Depth; ++depth) {
#pragma unroll
            for (int block = 0; block < Columns; ++block) {
                const int row = isTransposed<Of> ? block : depth;
                const int column = isTransposed<Of> ? depth : block;
                if ((Of == Layout::Triangle || Of == Layout::TransposedTriangle) && column > row) continue;
                const auto* const pack =
                    packIn(right, down, column * blockSide + across) + row * blockSide * panelWidth;
                sums[block].template add<F>(left[depth], swapMiddle(loadMatrices<!isTransposed<Of>>(pack)));
            }
        }
    }

    template <int Later, int Columns>
    __device__ static void await(BlockSums (&)[Columns]) {}

    __device__ static void share() {}
};

}  // namespace

void scanChunks(const CudaQueue& queue, const ScanProblem& problem) {
    hasWarpgroups(queue) ? scanOnWarpgroups(queue, problem) : launchScan<WarpProducts>(queue, problem);
}

}  // namespace keel::kernels
