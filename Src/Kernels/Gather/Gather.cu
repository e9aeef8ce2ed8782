#include "Kernels/Cuda/Packs.cuh"
#include "Kernels/Gather/Gather.h"

namespace keel::kernels {
namespace {

template <class T, int N>
__global__ void gatherKernel(GatherProblem p) {
    pdlWaitAndTrigger();
    const auto [row, column] = placeOfThread<N>(p.width);
    if (row >= p.rows) return;
    const std::int64_t id = p.ids[row] - p.firstId;

    const bool isKnown = id >= 0 && id < p.tableRows;
    Floats<N> pack = loadPackOrZeros<T, N>(isKnown ? p.table : nullptr, id * p.width + column);
    const Floats<N> addend = loadPackOrZeros<T, N>(p.addend, row * p.width + column);
#pragma unroll
    for (int i = 0; i < N; ++i) pack[i] = pack[i] * static_cast<float>(static_cast<T>(p.scale)) + addend[i];
    storePack<T, N>(p.y, row * p.width + column, pack);
}

}  // namespace

void launch(const CudaQueue& queue, const GatherProblem& p) {
    withPack(p.type, allowsWidePacks(p.type, p.width, p.table, p.addend, p.y), [&]<class T, int N>() {
        launchKernel(queue, gatherKernel<T, N>, threadPerPack(p.rows * p.width / N), p);
    });
}

}  // namespace keel::kernels
