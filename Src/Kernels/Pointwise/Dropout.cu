#include "Kernels/Cuda/Packs.cuh"
#include "Kernels/Pointwise/Dropout.h"

namespace keel::kernels {
namespace {

template <class T, int N>
__global__ void dropoutKernel(DropoutProblem p) {
    pdlWaitAndTrigger();
    const std::int64_t at = gridThread() * N;
    if (at >= p.elements) return;
    Floats<N> pack = loadPack<T, N>(p.x, at);
    const DropoutMask mask{p};
#pragma unroll
    for (int i = 0; i < N; ++i) pack[i] *= mask(at | i);  // Unlike a sum, this shows the compiler the shared draws.
    storePack<T, N>(p.y, at, pack);
}

}  // namespace

void launch(const CudaQueue& queue, const DropoutProblem& p) {
    withPack(p.type, allowsWidePacks(p.type, p.elements, p.x, p.y),
             [&]<class T, int N>() { launchKernel(queue, dropoutKernel<T, N>, threadPerPack(p.elements / N), p); });
}

}  // namespace keel::kernels
