// A thread to each byte of marks, so that no two write the same one.

#include "Kernels/Cuda/Packs.cuh"
#include "Kernels/Penalty/Penalty.h"

namespace keel::kernels {
namespace {

template <class T, int N>
__global__ void penaltyKernel(PenaltyProblem p) {
    pdlWaitAndTrigger();
    const auto [row, byte] = placeOfThread<1>(p.rowBytes());
    if (row >= p.rows) return;
    const std::int64_t first = byte * marksPerByte;
    const float penalty = p.settings[row].repetitionPenalty;
    unsigned marks = 0;
    if (penalty != 1) {
        marks = p.seen[gridThread()];
        const std::int64_t bit = p.tokens[row] - first;
        if (bit >= 0 && bit < marksPerByte) p.seen[gridThread()] = marks |= 1U << bit;
    }
#pragma unroll
    for (int bit = 0; bit < marksPerByte; bit += N) {
        if (first + bit >= p.width) return;
        Floats<N> pack = loadPack<T, N>(p.logits, row * p.width + first + bit);
#pragma unroll
        for (int i = 0; i < N; ++i) {
            if ((marks >> (bit + i) & 1) != 0) pack[i] = penalized(pack[i], penalty);
        }
        storePack<T, N>(p.y, row * p.width + first + bit, pack);
    }
}

}  // namespace

void launch(const CudaQueue& queue, const PenaltyProblem& p) {
    withPack(p.type, allowsWidePacks(p.type, p.width, p.logits, p.y), [&]<class T, int N>() {
        launchKernel(queue, penaltyKernel<T, N>, threadPerPack(p.rows * p.rowBytes()), p);
    });
}

}  // namespace keel::kernels
