// A filter's gradient with mma.sync, which every card has.

#include "Kernels/Convolution/FilterGradient.cuh"

namespace keel::kernels::filters {
namespace {

template <class T, int Features>
struct OnWarps : WarpSums<Features, 32> {
    __device__ static void publishCopies() {}

    template <class Work>
    __device__ void multiply(Stage<T, Features>& stage, Work meanwhile) {
        meanwhile();
        auto& fragments = reinterpret_cast<float (&)[2][OnWarps::depth / 8][4]>(this->sums);
        const int lane = laneIndex();
#pragma unroll
        for (int place = 0; place < stepPlaces; place += 16) {
            const uint4 dy[]{loadGradients(stage.dy, place, this->feature()),
                             loadGradients(stage.dy, place, this->feature() + 16)};
#pragma unroll
            for (int j = 0; j < OnWarps::depth / 8; j += 2) {
                const uint4 x =
                    loadMatrices<true>(packAcross(stage.windows, place + lane % 16, this->k() / pack + j + lane / 16));
#pragma unroll
                for (int i = 0; i < 2; ++i) {
                    multiplyAdd<T>(fragments[i][j], dy[i], x.x, x.y);
                    multiplyAdd<T>(fragments[i][j + 1], dy[i], x.z, x.w);
                }
            }
        }
    }
};

}  // namespace

void launchOnWarps(const CudaQueue& queue, const FilterGradientProblem& problem) {
    launchWith<OnWarps>(queue, problem);
}

}  // namespace keel::kernels::filters
