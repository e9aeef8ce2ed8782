#include "Kernels/Cuda/Reduce.cuh"
#include "Kernels/Cuda/Rows.cuh"
#include "Kernels/Softmax/Softmax.h"

namespace keel::kernels {
namespace {

/// A row's weights are exp(x - shift), and add up to the total.
struct RowWeights {
    float shift;
    float total;
};

template <class T, int N>
__device__ RowWeights weighRow(const RowShare<T, N>& row) {
    const float largest = reduceBlock(row.fold(-INFINITY, Max{}), Max{}, -INFINITY);
    const float shift = largest == -INFINITY ? 0 : largest;
    const float share = row.fold(0, [shift](float sum, float x) { return sum + __expf(x - shift); });
    return {shift, reduceBlock(share, Sum{})};
}

template <class T, int N>
__global__ __launch_bounds__(maxRowThreads) void softmaxKernel(SoftmaxProblem p) {
    pdlWaitAndTrigger();
    const std::int64_t start = blockIdx.x * p.width;
    const RowShare<T, N> row{static_cast<const T*>(p.x) + start, p.width};
    const RowWeights weights = weighRow(row);
    const float scale = weights.total == 0 ? 0 : 1 / weights.total;
    row.forEach([&](std::int64_t column, Floats<N> pack) {
#pragma unroll
        for (int i = 0; i < N; ++i) pack[i] = __expf(pack[i] - weights.shift) * scale;
        storePack<T, N>(p.y, start + column, pack);
    });
}

template <class T, int N>
__global__ __launch_bounds__(maxRowThreads) void logProbabilityKernel(LogProbabilityProblem p) {
    pdlWaitAndTrigger();
    const T* const row = static_cast<const T*>(p.logits) + blockIdx.x * p.width;
    const RowWeights weights = weighRow(RowShare<T, N>{row, p.width});
    if (threadIdx.x != 0) return;
    const std::int32_t id = p.ids[blockIdx.x];
    const float logTotal = weights.total == 0 ? 0 : logf(weights.total);  // A row masked whole gives minus infinity.
    p.y[blockIdx.x] = id >= 0 && id < p.width ? loadElement<T>(row, id) - weights.shift - logTotal : 0;
}

template <class T, int N>
__global__ __launch_bounds__(maxRowThreads) void softmaxGradientKernel(SoftmaxGradientProblem p) {
    pdlWaitAndTrigger();
    const std::int64_t start = blockIdx.x * p.width;
    const RowShare<T, N> weights{static_cast<const T*>(p.y) + start, p.width};
    const RowShare<T, N> given{static_cast<const T*>(p.dy) + start, p.width};
    float share = 0;
    weights.forEachWith(given, [&](std::int64_t, const Floats<N>& y, const Floats<N>& dy) {
#pragma unroll
        for (int i = 0; i < N; ++i) share += y[i] * dy[i];
    });
    const float mean = reduceBlock(share, Sum{});
    weights.forEachWith(given, [&](std::int64_t column, Floats<N> pack, const Floats<N>& dy) {
#pragma unroll
        for (int i = 0; i < N; ++i) pack[i] *= dy[i] - mean;
        storePack<T, N>(p.dx, start + column, pack);
    });
}

template <class T, int N>
__global__ __launch_bounds__(maxRowThreads) void logProbabilityGradientKernel(LogProbabilityGradientProblem p) {
    pdlWaitAndTrigger();
    const std::int64_t start = blockIdx.x * p.width;
    const std::int32_t id = p.ids[blockIdx.x];
    if (id < 0 || id >= p.width) {
        return forEachPack<N>(p.width, [&](std::int64_t column) { storePack<T, N>(p.dx, start + column, {}); });
    }
    const RowShare<T, N> row{static_cast<const T*>(p.logits) + start, p.width};
    const RowWeights weights = weighRow(row);
    const float scale = weights.total == 0 ? 0 : 1 / weights.total;
    const float dy = p.dy[blockIdx.x];
    row.forEach([&](std::int64_t column, Floats<N> pack) {
#pragma unroll
        for (int i = 0; i < N; ++i) pack[i] = dy * ((column + i == id) - __expf(pack[i] - weights.shift) * scale);
        storePack<T, N>(p.dx, start + column, pack);
    });
}

}  // namespace

void launch(const CudaQueue& queue, const SoftmaxProblem& p) {
    withPack(p.type, allowsWidePacks(p.type, p.width, p.x, p.y),
             [&]<class T, int N>() { launchKernel(queue, softmaxKernel<T, N>, blockPerRow(p.rows, p.width / N), p); });
}

void launch(const CudaQueue& queue, const LogProbabilityProblem& p) {
    withPack(p.type, allowsWidePacks(p.type, p.width, p.logits), [&]<class T, int N>() {
        launchKernel(queue, logProbabilityKernel<T, N>, blockPerRow(p.rows, p.width / N), p);
    });
}

void launch(const CudaQueue& queue, const SoftmaxGradientProblem& p) {
    withPack(p.type, allowsWidePacks(p.type, p.width, p.y, p.dy, p.dx), [&]<class T, int N>() {
        launchKernel(queue, softmaxGradientKernel<T, N>, blockPerRow(p.rows, p.width / N), p);
    });
}

void launch(const CudaQueue& queue, const LogProbabilityGradientProblem& p) {
    withPack(p.type, allowsWidePacks(p.type, p.width, p.logits, p.dx), [&]<class T, int N>() {
        launchKernel(queue, logProbabilityGradientKernel<T, N>, blockPerRow(p.rows, p.width / N), p);
    });
}

}  // namespace keel::kernels
