// The gradient of qkv is laid out over threads as QkvRotation.cu is. The gains take a second kernel, in which a thread
// keeps one pair of columns for a share of the rows.

#include "Kernels/Bidirectional/QkvRotation.cuh"

namespace keel::kernels {
namespace {

using namespace rotation;
using Problem = QkvRotationGradientProblem;

/// The gradient of a head after its norm: the sum over its copies, turned back.
template <class T, int N>
__device__ Pairs<N> turnedBack(const Problem& p, std::int64_t row, int head, int pair, const float2* turns,
                               float queryFactor) {
    const QkvRotationProblem& f = p.forward;
    const T* from = static_cast<const T*>(p.dy) + f.yIndex(row, head);
    const PairPlace place{f.rotation, f.headSize, pair};
    Pairs<N> sum = Pairs<N>::load(from, place);
    for (int copy = 1; copy < f.copiesOf(head); ++copy) {
        const Pairs<N> next = Pairs<N>::load(from += f.headSize, place);
#pragma unroll
        for (int i = 0; i < 2 * N; ++i) sum[i] += next[i];
    }
    if (pair < f.rotation.pairs && !f.isValue(head)) sum.turn(turns);
    if (head < f.heads && queryFactor != 1) sum.scale(queryFactor);
    return sum;
}

template <class T, int N>
__global__ __launch_bounds__(threads) void qkvGradientKernel(const __grid_constant__ Problem p) {
    __shared__ float2 turns[maxHeadSize / 2];
    const QkvRotationProblem& f = p.forward;
    pdlWaitAndTrigger();
    const std::int64_t row = blockIdx.x;
    const int half = f.headSize / 2;
    const float queryFactor = f.rotation.queryFactor(f.positions[row]);
    const auto placeOf = [&](int pair) { return PairPlace{f.rotation, f.headSize, pair}; };
    findTurns(f, row, turns, true);

    const int firstPair = threadIdx.x % teamLanes * N;
    for (int first = 0; first < f.headsInRow(); first += teams) {
        const int head = first + static_cast<int>(threadIdx.x) / teamLanes;
        const HeadNorm norm = f.normOf(head);
        const T* const x = static_cast<const T*>(f.qkv) + f.qkvIndex(row, head);
        const auto gradientAt = [&](int pair) {
            Pairs<N> gradient = turnedBack<T, N>(p, row, head, pair, turns + pair, queryFactor);
            if (norm.applies()) gradient.template applyGains<T>(norm, placeOf(pair));
            return gradient;
        };

        float scale = 0;  // It stays zero for a head that has no gradient, which may hold anything.
        float along = 0;  // The part of the gradient that lies along x.
        if (f.normalizes()) {
            const float ofNorm = normScale<T, N>(norm.applies() ? x : nullptr, f.headSize, norm.epsilon);
            float magnitudes = 0;
            for (int pair = firstPair; norm.applies() && pair < half; pair += teamLanes * N) {
                const Pairs<N> gradient = gradientAt(pair);
                const Pairs<N> given = turnedBack<T, N>(p, row, head, pair, turns + pair, queryFactor);
                const Pairs<N> values = Pairs<N>::load(x, placeOf(pair));
#pragma unroll
                for (int i = 0; i < 2 * N; ++i) {
                    along += gradient[i] * values[i];
                    magnitudes += fabsf(given[i]);
                }
            }
            along = reduceLanes<1, teamLanes>(along, Sum{}) * ofNorm * ofNorm / static_cast<float>(f.headSize);
            if (reduceLanes<1, teamLanes>(magnitudes, Sum{}) != 0) scale = ofNorm;
            if (p.scales != nullptr && !f.isValue(head) && firstPair == 0) p.scales[p.scaleIndex(row, head)] = scale;
        }
        for (int pair = firstPair; head < f.headsInRow() && pair < half; pair += teamLanes * N) {
            Pairs<N> gradient = gradientAt(pair);
            if (scale != 0) {
                const Pairs<N> values = Pairs<N>::load(x, placeOf(pair));
#pragma unroll
                for (int i = 0; i < 2 * N; ++i) gradient[i] = scale * (gradient[i] - values[i] * along);
            }
            gradient.store(static_cast<T*>(p.dqkv) + f.qkvIndex(row, head), placeOf(pair));
        }
    }
}

template <class T>
__global__ __launch_bounds__(maxHeadSize / 2) void gainGradientKernel(const __grid_constant__ Problem p) {
    const QkvRotationProblem& f = p.forward;
    const int share = blockIdx.x / 2;
    const bool ofKeys = blockIdx.x % 2 == 1;
    const int pair = threadIdx.x;
    const PairPlace place{f.rotation, f.headSize, pair};
    pdlWaitAndTrigger();
    Pairs<1> sums{};
    for (std::int64_t row = share; row < f.rows; row += p.gainShares) {
        float2 turn = turnOrRest(f.rotation, pair, f.positions[row], f.isLong(row));
        turn.y = -turn.y;
        const float queryFactor = f.rotation.queryFactor(f.positions[row]);
#pragma unroll 4
        for (int head = ofKeys ? f.heads : 0; head < f.heads + (ofKeys ? f.kvHeads : 0); ++head) {
            const float scale = p.scales[p.scaleIndex(row, head)];
            const Pairs<1> gradient = turnedBack<T, 1>(p, row, head, pair, &turn, queryFactor);
            const auto values = Pairs<1>::load(static_cast<const T*>(f.qkv) + f.qkvIndex(row, head), place);
#pragma unroll
            for (int i = 0; i < 2; ++i) sums[i] += scale != 0 ? gradient[i] * values[i] * scale : 0;
        }
    }
    sums.store((ofKeys ? p.dKeyGain : p.dQueryGain) + std::int64_t{share} * f.headSize, place);
}

}  // namespace

void launch(const CudaQueue& queue, const QkvRotationGradientProblem& p) {
    const QkvRotationProblem& f = p.forward;
    const bool wide = rotatesWholePacks(f.type, f.rotation) &&
                      allowsWidePacks(f.type, f.headSize / 2, f.qkv, p.dy, p.dqkv, f.queryNorm.gain, f.keyNorm.gain);
    withPack(f.type, wide, [&]<class T, int N>() {
        launchKernel(queue, qkvGradientKernel<T, N>, {f.rows, threads}, p);
        launchKernel(queue, gainGradientKernel<T>, {std::int64_t{2} * p.gainShares, f.headSize / 2}, p);
    });
}

}  // namespace keel::kernels
