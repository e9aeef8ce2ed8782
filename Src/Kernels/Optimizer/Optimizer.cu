// A block to each piece. Nothing is read twice, so these run at the speed of memory.

#include "Devices/Cuda/Elements.cuh"
#include "Kernels/Cuda/Reduce.cuh"
#include "Kernels/Optimizer/Optimizer.h"

namespace keel::kernels {
namespace {

constexpr int threads = 256;
constexpr int outcomeThreads = 512;
constexpr int packElements = widePack<float>;

/// Calls body(index, width) for this thread's packs of a piece, and then for its element past the last pack, if any.
template <class Piece, class Body>
__device__ void forPacks(const Piece& piece, const Body& body) {
    const int packed = piece.count / packElements * packElements;
    const auto thread = static_cast<int>(threadIdx.x);
#pragma unroll 4
    for (int i = thread * packElements; i < packed; i += threads * packElements) {
        body(piece.first + i, std::integral_constant<int, packElements>{});
    }
    if (packed + thread < piece.count) body(piece.first + packed + thread, std::integral_constant<int, 1>{});
}

template <int N>
__device__ void storeNarrow(void* to, std::int64_t index, const Floats<N>& pack) {
    if constexpr (N == 1) {
        storePack<__nv_bfloat16, 1>(to, index, pack);
    } else {
        static_cast<uint2*>(to)[index / N] = {packPair<__nv_bfloat16>(pack[0], pack[1]),
                                              packPair<__nv_bfloat16>(pack[2], pack[3])};
    }
}

__global__ void __launch_bounds__(threads) accumulateKernel(const __grid_constant__ AccumulateProblem p) {
    pdlWaitAndTrigger();
    const auto piece = p.group.piece(blockIdx.x);
    const AccumulateProblem::Tensor tensor = piece.tensor;
    const float* const earlier = p.settings->microBatch > 0 ? tensor.sum : nullptr;
    forPacks(piece, [&](std::int64_t index, auto width) {
        constexpr int n = decltype(width)::value;
        const Floats<n> term = loadPack<float, n>(tensor.term, index);
        Floats<n> sum = loadPackOrZeros<float, n>(earlier, index);
#pragma unroll
        for (int i = 0; i < n; ++i) sum[i] += term[i];
        storePack<float, n>(tensor.sum, index, sum);
    });
}

__global__ void __launch_bounds__(threads) squaresKernel(const __grid_constant__ SquaresProblem p) {
    pdlWaitAndTrigger();
    const auto piece = p.group.piece(blockIdx.x);
    const float* const gradient = piece.tensor.gradient;
    float sum = 0;
    forPacks(piece, [&](std::int64_t index, auto width) {
        constexpr int n = decltype(width)::value;
        const Floats<n> pack = loadPack<float, n>(gradient, index);
#pragma unroll
        for (int i = 0; i < n; ++i) sum += pack[i] * pack[i];
    });
    sum = reduceBlock(sum, Sum{});
    if (threadIdx.x == 0) p.squares[blockIdx.x] = sum;
}

__global__ void __launch_bounds__(outcomeThreads) outcomeKernel(OutcomeProblem p) {
    pdlWaitAndTrigger();
    double sum = 0;
#pragma unroll 8
    for (std::int64_t i = threadIdx.x; i < p.pieces; i += outcomeThreads) sum += p.squares[i];
    sum = reduceBlock(sum, Sum{});
    if (threadIdx.x == 0) p.finish(sum);
}

template <bool IsAdamW>
__global__ void __launch_bounds__(threads) updateKernel(const __grid_constant__ UpdateProblem p) {
    pdlWaitAndTrigger();
    if (p.outcome->skipped) return;
    const auto piece = p.group.piece(blockIdx.x);
    const UpdateProblem::Tensor tensor = piece.tensor;
    const UpdateFactors f{p.rule, *p.outcome, tensor.decays};
    forPacks(piece, [&](std::int64_t index, auto width) {
        constexpr int n = decltype(width)::value;
        const Floats<n> gradient = loadPack<float, n>(tensor.gradient, index);
        Floats<n> weight = loadPack<float, n>(tensor.weight, index);
        Floats<n> first = loadPackOrZeros<float, n>(tensor.firstMoment, index);
        Floats<n> second = IsAdamW ? loadPack<float, n>(tensor.secondMoment, index) : Floats<n>{};
#pragma unroll
        for (int i = 0; i < n; ++i) {
            const float g = gradient[i] * f.gradientScale;
            if constexpr (IsAdamW) {
                first[i] += f.oneMinusBeta1 * (g - first[i]);
                second[i] = f.beta2 * second[i] + f.oneMinusBeta2 * g * g;
                weight[i] -= f.decay * weight[i];
                weight[i] -= f.stepSize * first[i] / (sqrtf(second[i]) / f.secondCorrection + f.epsilon);
            } else {
                first[i] = f.beta1 * first[i] + (g + f.decay * weight[i]);
                weight[i] -= f.stepSize * first[i];
            }
        }
        storePack<float, n>(tensor.weight, index, weight);
        if (tensor.narrowWeight != nullptr) storeNarrow(tensor.narrowWeight, index, weight);
        if (tensor.firstMoment != nullptr) storePack<float, n>(tensor.firstMoment, index, first);
        if constexpr (IsAdamW) storePack<float, n>(tensor.secondMoment, index, second);
    });
}

__global__ void __launch_bounds__(threads) settleKernel(const __grid_constant__ SettleProblem p) {
    pdlWaitAndTrigger();
    const auto [tensor, first, count] = p.group.piece(blockIdx.x);
    const std::uint8_t* const from = p.outcome->skipped ? tensor.saved : tensor.present;
    std::uint8_t* const to = p.outcome->skipped ? tensor.present : tensor.saved;
    for (std::int64_t i = first + threadIdx.x; i < first + count; i += threads) to[i] = from[i];
}

__global__ void __launch_bounds__(threads) transferKernel(const __grid_constant__ TransferProblem p) {
    pdlWaitAndTrigger();
    const auto [tensor, first, count] = p.group.piece(blockIdx.x);
    const std::uint8_t* const from = tensor.from + first;
    std::uint8_t* const to = tensor.to + first;
    const auto thread = static_cast<int>(threadIdx.x);
    constexpr int packBytes = sizeof(uint4);
#pragma unroll 2
    for (int i = thread; i < count / packBytes; i += threads)
        reinterpret_cast<uint4*>(to)[i] = reinterpret_cast<const uint4*>(from)[i];
    if (const int last = count / packBytes * packBytes + thread; last < count) to[last] = from[last];
}

}  // namespace

void launch(const CudaQueue& queue, const AccumulateProblem& p) {
    launchKernel(queue, accumulateKernel, {p.group.pieces(), threads}, p);
}

void launch(const CudaQueue& queue, const SquaresProblem& p) {
    launchKernel(queue, squaresKernel, {p.group.pieces(), threads}, p);
}

void launch(const CudaQueue& queue, const OutcomeProblem& p) {
    launchKernel(queue, outcomeKernel, {1, outcomeThreads}, p);
}

void launch(const CudaQueue& queue, const UpdateProblem& p) {
    launchKernel(queue, p.rule.isAdamW ? updateKernel<true> : updateKernel<false>,
                 {.blocks = p.group.pieces(), .threads = threads, .feedsEarlyReads = true}, p);
}

void launch(const CudaQueue& queue, const SettleProblem& p) {
    launchKernel(queue, settleKernel, {.blocks = p.group.pieces(), .threads = threads, .feedsEarlyReads = true}, p);
}

void launch(const CudaQueue& queue, const TransferProblem& p) {
    launchKernel(queue, transferKernel, {.blocks = p.group.pieces(), .threads = threads, .feedsEarlyReads = true}, p);
}

}  // namespace keel::kernels
