// The implicit GEMM with mma.sync, which every card has.

#include "Kernels/Convolution/ImplicitGemm.cuh"

namespace keel::kernels::implicit {
namespace {

struct Warps {
    static constexpr bool isHopper = false;

    __device__ static void publishCopies() {}

    template <class T, Tiling Tile, class Work>
    __device__ static void multiply(float (&sums)[Tile.features / 2], Stage<T, Tile>& stage, Work meanwhile) {
        meanwhile();
        auto& fragments = reinterpret_cast<float (&)[Tile.features / 8][4]>(sums);
        const int lane = laneIndex();
#pragma unroll
        for (int index = 0; index < rowPacks; index += 2) {
            const uint4 x = loadMatrices(packIn(stage.x, warpIndex() * 16 + lane % 16, index + lane / 16));
#pragma unroll
            for (int i = 0; i < Tile.features / 8; i += 2) {
                const uint4 filters =
                    loadMatrices(packIn(stage.filters, (i + lane / 16) * 8 + lane % 8, index + lane / 8 % 2));
                multiplyAdd<T>(fragments[i], x, filters.x, filters.y);
                multiplyAdd<T>(fragments[i + 1], x, filters.z, filters.w);
            }
        }
    }
};

}  // namespace

void launchOnWarps(const CudaQueue& queue, const ConvolutionProblem& problem, const Choice& choice) {
    launchOn<Warps>(queue, problem, choice);
}

}  // namespace keel::kernels::implicit
