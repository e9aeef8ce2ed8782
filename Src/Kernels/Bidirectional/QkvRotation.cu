// A block to each row, whose angles it works out once. A team of lanes takes a head: each lane a pack in its first
// half, and the matching pack in its second.

#include "Kernels/Bidirectional/QkvRotation.cuh"

namespace keel::kernels {
namespace {

using namespace rotation;
using Problem = QkvRotationProblem;

template <class T, int N>
__global__ __launch_bounds__(threads) void qkvRotationKernel(const __grid_constant__ Problem p) {
    __shared__ float2 turns[maxHeadSize / 2];
    pdlWaitAndTrigger();
    const std::int64_t row = blockIdx.x;
    const int half = p.headSize / 2;
    for (int pair = threadIdx.x; p.frequencies != nullptr && pair < half; pair += threads)
        turns[pair] = turnOf(p, row, pair);
    __syncthreads();

    for (int first = 0; first < p.headsInRow(); first += teams) {
        const int head = first + static_cast<int>(threadIdx.x) / teamLanes;
        const T* const from = static_cast<const T*>(p.qkv) + p.qkvIndex(row, head);
        const HeadNorm norm = p.normOf(head);
        const float scale = normScale<T, N>(norm.gain != nullptr ? from : nullptr, p.headSize, norm.epsilon);
        for (int pair = threadIdx.x % teamLanes * N; head < p.headsInRow() && pair < half; pair += teamLanes * N) {
            Pairs<N> pairs = Pairs<N>::load(from, pair, p.headSize);
            if (norm.gain != nullptr) {
                const Pairs<N> gains = Pairs<N>::load(static_cast<const T*>(norm.gain), pair, p.headSize);
#pragma unroll
                for (int i = 0; i < 2 * N; ++i) pairs[i] *= scale * (gains[i] + norm.gainOffset);
            }
            if (p.frequencies != nullptr && !p.isValue(head)) pairs.turn(turns + pair);
            T* to = static_cast<T*>(p.y) + p.yIndex(row, head);
            for (int copy = 0; copy < p.copiesOf(head); ++copy, to += p.headSize) pairs.store(to, pair, p.headSize);
        }
    }
}

}  // namespace

void launch(const CudaQueue& queue, const QkvRotationProblem& p) {
    const bool wide = allowsWidePacks(p.type, p.headSize / 2, p.qkv, p.y, p.queryNorm.gain, p.keyNorm.gain);
    withPack(p.type, wide,
             [&]<class T, int N>() { launchKernel(queue, qkvRotationKernel<T, N>, {p.rows, threads}, p); });
}

}  // namespace keel::kernels
