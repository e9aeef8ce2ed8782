// A block to each row, whose angles it works out once. A team of lanes takes a head: each lane a pack in its first
// half, and the matching pack in its second.

#include "Devices/Cuda/Elements.cuh"
#include "Kernels/Bidirectional/QkvRotation.h"
#include "Kernels/Cuda/Reduce.cuh"

namespace keel::kernels {
namespace {

using Problem = QkvRotationProblem;

constexpr int threads = 128;
constexpr int teamLanes = 4;
constexpr int teams = threads / teamLanes;

/// For a whole warp to call. A lane whose team has no norm to apply passes a null head.
template <class T, int N>
__device__ float normScale(const T* head, int headSize, float epsilon) {
    float squares = 0;
    for (int e = threadIdx.x % teamLanes * N; head != nullptr && e < headSize; e += teamLanes * N) {
        const Floats<N> pack = loadPack<T, N>(head, e);
#pragma unroll
        for (int i = 0; i < N; ++i) squares += pack[i] * pack[i];
    }
    return rsqrtf(reduceLanes<1, teamLanes>(squares, Sum{}) / static_cast<float>(headSize) + epsilon);
}

template <class T, int N>
__device__ Floats<N> loadNormalized(const T* head, int element, const HeadNorm& norm, float scale) {
    Floats<N> pack = loadPack<T, N>(head, element);
    if (norm.gain == nullptr) return pack;
    const Floats<N> gains = loadPack<T, N>(norm.gain, element);
#pragma unroll
    for (int i = 0; i < N; ++i) pack[i] *= scale * (gains[i] + norm.gainOffset);
    return pack;
}

template <class T, int N>
__global__ __launch_bounds__(threads) void qkvRotationKernel(const __grid_constant__ Problem p) {
    __shared__ float2 turns[maxHeadSize / 2];  // A cosine and a sine for each pair.
    pdlWaitAndTrigger();
    const std::int64_t row = blockIdx.x;
    const int half = p.headSize / 2;
    for (int pair = threadIdx.x; p.frequencies != nullptr && pair < half; pair += threads) {
        float2 turn;
        sincospif(rotaryHalfTurns(p.positions[row], p.frequencies[pair]), &turn.y, &turn.x);
        turns[pair] = {turn.x * p.magnitude, turn.y * p.magnitude};
    }
    __syncthreads();

    for (int first = 0; first < p.headsInRow(); first += teams) {
        const int head = first + static_cast<int>(threadIdx.x) / teamLanes;
        const T* const from = static_cast<const T*>(p.qkv) + p.qkvIndex(row, head);
        const HeadNorm norm = p.normOf(head);
        const float scale = normScale<T, N>(norm.gain != nullptr ? from : nullptr, p.headSize, norm.epsilon);
        for (int pair = threadIdx.x % teamLanes * N; head < p.headsInRow() && pair < half; pair += teamLanes * N) {
            Floats<N> low = loadNormalized<T, N>(from, pair, norm, scale);
            Floats<N> high = loadNormalized<T, N>(from, half + pair, norm, scale);
            if (p.frequencies != nullptr && !p.isValue(head)) {
#pragma unroll
                for (int i = 0; i < N; ++i) {
                    const float2 turn = turns[pair + i];
                    const float turnedLow = low[i] * turn.x - high[i] * turn.y;
                    high[i] = high[i] * turn.x + low[i] * turn.y;
                    low[i] = turnedLow;
                }
            }
            T* to = static_cast<T*>(p.y) + p.yIndex(row, head) + pair;
            for (int copy = 0; copy < p.copiesOf(head); ++copy, to += p.headSize) {
                storePack<T, N>(to, 0, low);
                storePack<T, N>(to, half, high);
            }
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
