// A block to each sequence. Its warps share out the rows of a strip of columns, and then combine their results.

#include "Devices/Cuda/Elements.cuh"
#include "Kernels/Cuda/Reduce.cuh"
#include "Kernels/Pool/Pool.h"
#include "Kernels/Ranking.h"

namespace keel::kernels {
namespace {

constexpr int warps = 16;
constexpr int threads = warps * warpLanes;

template <class T, int N>
__device__ Floats<N> poolShare(const PoolProblem& p, const PoolRule& rule, std::int64_t column) {
    Floats<N> share;
#pragma unroll
    for (int i = 0; i < N; ++i) share[i] = rule.identity();
    if (column >= p.width) return share;
#pragma unroll 8
    for (std::int64_t row = rule.begin + warpIndex(); row < rule.end; row += warps) {
        const Floats<N> pack = loadPack<T, N>(p.x, row * p.width + column);
#pragma unroll
        for (int i = 0; i < N; ++i) share[i] = rule.combine(share[i], rule.weightOf(row) * pack[i]);
    }
    return share;
}

template <class T, int N, class Output>
__global__ __launch_bounds__(threads) void poolKernel(PoolProblem p) {
    constexpr int strip = warpLanes * N;
    __shared__ Floats<N> shares[warps][warpLanes];
    pdlWaitAndTrigger();
    const std::int32_t first = p.firstOf(blockIdx.x);
    const std::int32_t last = p.offsetOf(blockIdx.x + 1);
    const std::int64_t outputs = p.poolingCount * p.width;
    Output* const y = static_cast<Output*>(p.y) + blockIdx.x * outputs;
    if (first >= last) {
        for (std::int64_t i = threadIdx.x; i < outputs; i += threads) storeElement<Output>(y, i, 0);
        return;
    }

    float squares = 0;
    for (int pooling = 0; pooling < p.poolingCount; ++pooling) {
        const PoolRule rule{p.poolings[pooling], p.offsetOf(blockIdx.x), first, last};
        for (std::int64_t start = 0; start < p.width; start += strip) {
            shares[warpIndex()][laneIndex()] = poolShare<T, N>(p, rule, start + laneIndex() * N);
            __syncthreads();
            if (threadIdx.x < strip && start + threadIdx.x < p.width) {
                float result = rule.identity();
                for (const auto& share : shares) result = rule.combine(result, share[threadIdx.x / N][threadIdx.x % N]);
                result *= rule.scale;
                squares += result * result;
                storeElement<Output>(y, pooling * p.width + start + threadIdx.x, result);
            }
            __syncthreads();
        }
    }
    if (!p.unitLength) return;
    const float scale = unitScale(reduceBlock(squares, Sum{}));
    for (std::int64_t i = threadIdx.x; i < outputs; i += threads) {
        storeElement<Output>(y, i, loadElement<Output>(y, i) * scale);
    }
}

/// A block takes a warp's width of one sequence's columns, and its warps share out the rows.
template <class T>
__global__ __launch_bounds__(threads) void poolGradientKernel(PoolGradientProblem gradient) {
    __shared__ TopKey ofWarp[warps][warpLanes];
    pdlWaitAndTrigger();
    const PoolProblem& p = gradient.forward;
    const std::int64_t strips = ceilDiv(p.width, warpLanes);
    const std::int64_t sequence = blockIdx.x / strips;
    const std::int64_t column = blockIdx.x % strips * warpLanes + laneIndex();
    const std::int32_t first = p.firstOf(sequence);
    const std::int32_t last = column < p.width ? p.offsetOf(sequence + 1) : first;

    TopKey best = 0;
    if (p.x != nullptr) {
        for (std::int64_t row = first + warpIndex(); row < last; row += warps) {
            best = max(best, topKeyOf(loadElement<T>(p.x, row * p.width + column), row));
        }
        ofWarp[warpIndex()][laneIndex()] = best;
        __syncthreads();
        for (const auto& keys : ofWarp) best = max(best, keys[laneIndex()]);
    }
    if (first >= last) return;

    PoolRule rules[maxPoolings];
    float dy[maxPoolings]{};
#pragma unroll
    for (int i = 0; i < maxPoolings; ++i) {
        if (i >= p.poolingCount) continue;
        const std::int64_t at = (sequence * p.poolingCount + i) * p.width + column;
        dy[i] = p.outputType == DType::F32 ? loadElement<float>(gradient.dy, at) : loadElement<T>(gradient.dy, at);
        rules[i] = {p.poolings[i], p.offsetOf(sequence), first, last};
    }
    for (std::int64_t row = first + warpIndex(); row < last; row += warps) {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < maxPoolings; ++i) {
            sum += dy[i] * (rules[i].takesLargest ? row == indexOfKey(best) : rules[i].slopeOf(row));
        }
        storeElement<T>(gradient.dx, row * p.width + column, sum);
    }
}

}  // namespace

void launch(const CudaQueue& queue, const PoolProblem& p) {
    withPack(p.type, allowsWidePacks(p.type, p.width, p.x), [&]<class T, int N>() {
        launchKernel(queue, p.outputType == DType::F32 ? poolKernel<T, N, float> : poolKernel<T, N, T>,
                     {p.sequences, threads}, p);
    });
}

void launch(const CudaQueue& queue, const PoolGradientProblem& p) {
    const LaunchShape shape{p.forward.sequences * ceilDiv(p.forward.width, warpLanes), threads};
    withElement(p.forward.type, [&]<class T>() { launchKernel(queue, poolGradientKernel<T>, shape, p); });
}

}  // namespace keel::kernels
