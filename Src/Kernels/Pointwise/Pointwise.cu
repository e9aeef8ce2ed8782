#include "Kernels/Cuda/Activate.cuh"
#include "Kernels/Cuda/Packs.cuh"
#include "Kernels/Pointwise/Pointwise.h"

namespace keel::kernels {
namespace {

template <class T, int N>
__global__ void pointwiseKernel(PointwiseProblem p) {
    pdlWaitAndTrigger();
    const auto [row, column] = placeOfThread<N>(p.width);
    if (row >= p.rows) return;
    const std::int64_t from = row * p.width * (p.gated ? 2 : 1) + column;
    const std::int64_t to = row * p.width + column;

    Floats<N> pack = loadPack<T, N>(p.x, from);
    const Floats<N> factor = loadPackOrZeros<T, N>(p.gated ? p.x : nullptr, from + p.width);
    const Floats<N> bias = loadPackOrZeros<T, N>(p.bias, column);
    const Floats<N> addend = loadPackOrZeros<T, N>(p.addend, to);
#pragma unroll
    for (int i = 0; i < N; ++i)
        pack[i] = activate(p.activation, pack[i] + bias[i]) * (p.gated ? factor[i] : 1) + addend[i];
    storePack<T, N>(p.y, to, pack);
}

}  // namespace

void launch(const CudaQueue& queue, const PointwiseProblem& p) {
    withPack(p.type, allowsWidePacks(p.type, p.width, p.x, p.bias, p.addend, p.y), [&]<class T, int N>() {
        launchKernel(queue, pointwiseKernel<T, N>, threadPerPack(p.rows * p.width / N), p);
    });
}

}  // namespace keel::kernels
