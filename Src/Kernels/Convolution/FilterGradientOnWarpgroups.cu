// A filter's gradient with Hopper's wgmma, which runs while the threads start their next loads.

#include "Kernels/Convolution/FilterGradient.cuh"
#include "Kernels/Cuda/WarpgroupProduct.cuh"

namespace keel::kernels::filters {
namespace {

template <class T, int Features>
struct OnWarpgroups : WarpSums<Features, 16> {
    /// wgmma reads shared memory through the async proxy.
    __device__ static void publishCopies() { fenceAsyncProxy(); }

    template <class Work>
    __device__ void multiply(Stage<T, Features>& stage, Work meanwhile) {
        uint4 dy[stepPlaces / 16];
#pragma unroll
        for (int i = 0; i < stepPlaces / 16; ++i) dy[i] = loadGradients(stage.dy, 16 * i, this->feature());
        const SharedMatrix windows{&stage.windows[uniform(this->k() / panelWidth)]};
        startProducts(this->sums, [&] {
#pragma unroll
            for (int i = 0; i < stepPlaces / 16; ++i) multiplyAdd<T>(this->sums, dy[i], windows.at(16 * i, 0));
        });
        meanwhile();
        awaitProducts<0>(this->sums);
    }
};

}  // namespace

void launchOnWarpgroups(const CudaQueue& queue, const FilterGradientProblem& problem) {
    launchWith<OnWarpgroups>(queue, problem);
}

}  // namespace keel::kernels::filters
