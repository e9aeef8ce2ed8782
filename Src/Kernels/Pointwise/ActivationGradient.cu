#include "Kernels/Cuda/Packs.cuh"
#include "Kernels/Cuda/Tangent.cuh"
#include "Kernels/Pointwise/ActivationGradient.h"

namespace keel::kernels {
namespace {

template <class T, int N>
__global__ void activationGradientKernel(ActivationGradientProblem p) {
    pdlWaitAndTrigger();
    const std::int64_t at = gridThread() * N;
    if (at >= p.rows * p.width) return;
    Floats<N> pack = loadPack<T, N>(p.x, at);
    const Floats<N> dy = loadPack<T, N>(p.dy, at);
    withTangent(p.activation, [&](auto tangentAt) {
#pragma unroll
        for (int i = 0; i < N; ++i) pack[i] = dy[i] * tangentAt(pack[i]).slope;
    });
    storePack<T, N>(p.dx, at, pack);
}

template <class T, int N>
__global__ void gateGradientKernel(ActivationGradientProblem p) {
    pdlWaitAndTrigger();
    const auto [row, column] = placeOfThread<N>(p.width);
    if (row >= p.rows) return;
    const std::int64_t at = 2 * row * p.width + column;
    Floats<N> gate = loadPack<T, N>(p.x, at);
    Floats<N> factor = loadPack<T, N>(p.x, at + p.width);
    const Floats<N> dy = loadPack<T, N>(p.dy, row * p.width + column);
    withTangent(p.activation, [&](auto tangentAt) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
            const Tangent tangent = tangentAt(gate[i]);
            gate[i] = dy[i] * factor[i] * tangent.slope;
            factor[i] = dy[i] * tangent.value;
        }
    });
    storePack<T, N>(p.dx, at, gate);
    storePack<T, N>(p.dx, at + p.width, factor);
}

}  // namespace

void launch(const CudaQueue& queue, const ActivationGradientProblem& p) {
    withPack(p.type, allowsWidePacks(p.type, p.width, p.x, p.dy, p.dx), [&]<class T, int N>() {
        launchKernel(queue, p.gated ? gateGradientKernel<T, N> : activationGradientKernel<T, N>,
                     threadPerPack(p.rows * p.width / N), p);
    });
}

}  // namespace keel::kernels
