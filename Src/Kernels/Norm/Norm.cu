#include "Kernels/Norm/Norm.h"
#include "Kernels/Norm/NormaliseRow.cuh"

namespace keel::kernels {
namespace {

template <class T, int N>
__global__ __launch_bounds__(maxRowThreads) void normKernel(NormProblem p) {
    takeTurn();
    const std::int64_t start = blockIdx.x * p.width;
    if (p.residual != nullptr) {
        // No barrier follows, because each thread reads back only the packs that it wrote.
        forEachPack<N>(p.width, [&](std::int64_t column) {
            Floats<N> sum = loadPack<T, N>(p.x, start + column);
            const Floats<N> residual = loadPack<T, N>(p.residual, start + column);
#pragma unroll
            for (int i = 0; i < N; ++i) sum[i] += residual[i];
            storePack<T, N>(p.sum, start + column, sum);
        });
    }
    normaliseRow<T, N>({p.kind, p.epsilon, p.gainOffset, p.gain, p.bias}, p.width,
                       static_cast<const T*>(p.residual != nullptr ? p.sum : p.x) + start, static_cast<T*>(p.y) + start,
                       p.addend != nullptr ? static_cast<const T*>(p.addend) + start : nullptr);
}

}  // namespace

void launch(const CudaQueue& queue, const NormProblem& p) {
    const bool wide = allowsWidePacks(p.type, p.width, p.x, p.residual, p.gain, p.bias, p.addend, p.sum, p.y);
    withPack(p.type, wide,
             [&]<class T, int N>() { launchKernel(queue, normKernel<T, N>, blockPerRow(p.rows, p.width / N), p); });
}

}  // namespace keel::kernels
