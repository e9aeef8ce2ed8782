// A block to each row, whose angles it works out once. A team of lanes takes a head: each lane a pack of its pairs
// at a time.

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
    const float queryFactor = p.rotation.queryFactor(p.positions[row]);
    findTurns(p, row, turns, false);

    for (int first = 0; first < p.headsInRow(); first += teams) {
        const int head = first + static_cast<int>(threadIdx.x) / teamLanes;
        const T* const from = static_cast<const T*>(p.qkv) + p.qkvIndex(row, head);
        const HeadNorm norm = p.normOf(head);
        const float scale = normScale<T, N>(norm.applies() ? from : nullptr, p.headSize, norm.epsilon);
        for (int pair = threadIdx.x % teamLanes * N; head < p.headsInRow() && pair < half; pair += teamLanes * N) {
            const PairPlace place{p.rotation, p.headSize, pair};
            Pairs<N> pairs = Pairs<N>::load(from, place);
            if (norm.applies()) pairs.template applyGains<T>(norm, place, scale);
            if (pair < p.rotation.pairs && !p.isValue(head)) pairs.turn(turns + pair);
            if (head < p.heads && queryFactor != 1) pairs.scale(queryFactor);
            T* to = static_cast<T*>(p.y) + p.yIndex(row, head);
            for (int copy = 0; copy < p.copiesOf(head); ++copy, to += p.headSize) pairs.store(to, place);
        }
    }
}

}  // namespace

void launch(const CudaQueue& queue, const QkvRotationProblem& p) {
    const bool wide = rotatesWholePacks(p.type, p.rotation) &&
                      allowsWidePacks(p.type, p.headSize / 2, p.qkv, p.y, p.queryNorm.gain, p.keyNorm.gain);
    withPack(p.type, wide,
             [&]<class T, int N>() { launchKernel(queue, qkvRotationKernel<T, N>, {p.rows, threads}, p); });
}

}  // namespace keel::kernels
