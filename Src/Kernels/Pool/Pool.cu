// A block to each sequence. Its warps share out the rows of a strip of columns, and then combine their results.

#include "Devices/Cuda/Elements.cuh"
#include "Kernels/Cuda/Reduce.cuh"
#include "Kernels/Pool/Pool.h"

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

}  // namespace

void launch(const CudaQueue& queue, const PoolProblem& p) {
    withPack(p.type, allowsWidePacks(p.type, p.width, p.x), [&]<class T, int N>() {
        launchKernel(queue, p.outputType == DType::F32 ? poolKernel<T, N, float> : poolKernel<T, N, T>,
                     {p.sequences, threads}, p);
    });
}

}  // namespace keel::kernels
