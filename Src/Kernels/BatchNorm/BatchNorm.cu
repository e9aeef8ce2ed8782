// Each thread keeps to one pack of channels and goes down the rows, so what belongs to its channels stays in registers.

#include <bit>

#include "Devices/Cuda/Elements.cuh"
#include "Kernels/BatchNorm/BatchNorm.h"
#include "Kernels/Cuda/Activate.cuh"
#include "Kernels/Cuda/Reduce.cuh"

namespace keel::kernels::batchnorm {
namespace {

constexpr int threads = 256;

/// A block has one split of the rows, and up to a warp's width of packs.
struct Grid {
    int packsAcross;
    int blocksAcross;
    int splitRows;
};

template <class T, int N>
class Column {
public:
    __device__ Column(const Batch& batch, const Grid& grid)
        : batch_(batch),
          across_(grid.packsAcross),
          split_(blockIdx.x / grid.blocksAcross),
          channel_((blockIdx.x % grid.blocksAcross * across_ + threadIdx.x % across_) * N),
          row_(split_ * grid.splitRows + threadIdx.x / across_),
          endRow_(exists() ? min((split_ + 1) * grid.splitRows, batch.rows) : 0) {}

    /// Of a vector that may be absent.
    __device__ float ownOf(const float* vector, int i) const {
        return exists() && vector != nullptr ? vector[channel_ + i] : 0;
    }

    /// Calls visit(index, x, other) for each of the thread's packs. The other matrix may be absent.
    template <class Visit>
    __device__ void forRows(const void* other, Visit visit) const {
        constexpr int inFlight = 4;
        const int step = threads / across_;
        const auto indexOf = [&](int row) { return std::int64_t{row} * batch_.channels + channel_; };
        const auto load = [&](const void* from, int row) {
            return from != nullptr && row < endRow_
                       ? *reinterpret_cast<const Bits*>(static_cast<const T*>(from) + indexOf(row))
                       : Bits{};
        };
#pragma unroll 1
        for (int first = row_; first < endRow_; first += inFlight * step) {
            Bits xs[inFlight];
            Bits others[inFlight];
#pragma unroll
            for (int i = 0; i < inFlight; ++i) {
                xs[i] = load(batch_.x, first + i * step);
                others[i] = load(other, first + i * step);
            }
#pragma unroll
            for (int i = 0; i < inFlight; ++i) {
                const int row = first + i * step;
                if (row < endRow_) visit(indexOf(row), loadPack<T, N>(&xs[i], 0), loadPack<T, N>(&others[i], 0));
            }
        }
    }

    /// Merges the block's threads in a fixed tree, and writes the split's parts.
    template <class Part>
    __device__ void mergeInto(Part* parts, Part (&own)[N]) const {
        __shared__ Part offered[N][threads];
        for (int half = threads / 2; half >= across_; half /= 2) {
            if (threadIdx.x >= half && threadIdx.x < 2 * half) {
#pragma unroll
                for (int i = 0; i < N; ++i) offered[i][threadIdx.x] = own[i];
            }
            __syncthreads();
            if (threadIdx.x < half) {
#pragma unroll
                for (int i = 0; i < N; ++i) own[i].merge(offered[i][threadIdx.x + half]);
            }
        }
        if (threadIdx.x >= across_ || !exists()) return;
#pragma unroll
        for (int i = 0; i < N; ++i) parts[std::int64_t{split_} * batch_.channels + channel_ + i] = own[i];
    }

private:
    using Bits = std::conditional_t<N == 1, T, uint4>;

    __device__ bool exists() const { return channel_ < batch_.channels; }

    const Batch& batch_;
    int across_;
    int split_;
    int channel_;
    int row_;
    int endRow_;
};

/// What a normalization does to one channel.
struct Channel {
    float mean;
    float inverse;  ///< Of the deviation.
    float scale;
    float bias;

    __device__ float normalized(float x) const { return fmaf(x - mean, scale, bias); }
    /// The gradient ahead of the ReLU.
    __device__ float passed(bool rectifies, float x, float dy) const {
        return rectifies && normalized(x) <= 0 ? 0 : dy;
    }
};

template <class T, int N>
__device__ void loadChannels(const Normalization& norm, const Column<T, N>& column, Channel (&channels)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
        const float inverse = rsqrtf(column.ownOf(norm.variance, i) + norm.epsilon);
        channels[i] = {column.ownOf(norm.mean, i), inverse, inverse * column.ownOf(norm.gain, i),
                       column.ownOf(norm.bias, i)};
    }
}

/// Welford's recurrence.
template <class T, int N>
__global__ __launch_bounds__(threads) void momentsKernel(const __grid_constant__ StatisticsProblem p, Grid grid) {
    pdlWaitAndTrigger();
    const Column<T, N> column{p.batch, grid};
    Moments moments[N]{};
    column.forRows(nullptr, [&](std::int64_t, const Floats<N>& x, const Floats<N>&) {
        const float count = moments[0].count + 1;
        const float share = __frcp_rn(count);
#pragma unroll
        for (int i = 0; i < N; ++i) {
            const float distance = x[i] - moments[i].mean;
            const float mean = fmaf(distance, share, moments[i].mean);
            moments[i] = {count, mean, fmaf(distance, x[i] - mean, moments[i].squares)};
        }
    });
    column.mergeInto(p.parts, moments);
}

template <class T, int N>
__global__ __launch_bounds__(threads) void normalizeKernel(const __grid_constant__ NormalizeProblem p, Grid grid) {
    pdlWaitAndTrigger();
    const Column<T, N> column{p.norm.batch, grid};
    Channel channels[N];
    loadChannels(p.norm, column, channels);
    column.forRows(p.residual, [&](std::int64_t index, const Floats<N>& x, Floats<N> sums) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
            sums[i] += channels[i].normalized(x[i]);
            if (p.norm.rectifies) sums[i] = activate(Activation::Relu, sums[i]);
        }
        storePack<T, N>(p.y, index, sums);
    });
}

template <class T, int N>
__global__ __launch_bounds__(threads) void gradientSumsKernel(const __grid_constant__ ParameterGradientProblem p,
                                                              Grid grid) {
    pdlWaitAndTrigger();
    const Column<T, N> column{p.norm.batch, grid};
    Channel channels[N];
    loadChannels(p.norm, column, channels);
    GradientSums sums[N]{};
    column.forRows(p.dy, [&](std::int64_t, const Floats<N>& x, const Floats<N>& dy) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
            const float passed = channels[i].passed(p.norm.rectifies, x[i], dy[i]);
            sums[i].merge({passed * (x[i] - channels[i].mean), passed});
        }
    });
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i].gain *= channels[i].inverse;
    column.mergeInto(p.parts, sums);
}

template <class T, int N>
__global__ __launch_bounds__(threads) void inputGradientKernel(const __grid_constant__ InputGradientProblem p,
                                                               Grid grid) {
    pdlWaitAndTrigger();
    const Column<T, N> column{p.norm.batch, grid};
    Channel channels[N];
    loadChannels(p.norm, column, channels);
    const float share = __frcp_rn(static_cast<float>(p.norm.batch.rows));
    Floats<N> byMean;
    Floats<N> byVariance;
#pragma unroll
    for (int i = 0; i < N; ++i) {
        byMean[i] = column.ownOf(p.dBias, i) * share;
        byVariance[i] = column.ownOf(p.dGain, i) * share * channels[i].inverse;
    }
    column.forRows(p.dy, [&](std::int64_t index, const Floats<N>& x, Floats<N> gradient) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
            const Channel& channel = channels[i];
            const float byStatistics = fmaf(x[i] - channel.mean, byVariance[i], byMean[i]);
            gradient[i] = (channel.passed(p.norm.rectifies, x[i], gradient[i]) - byStatistics) * channel.scale;
        }
        storePack<T, N>(p.dx, index, gradient);
    });
}

/// A block to each eight channels, whose parts are neighbours.
constexpr int mergedChannels = 8;

template <class Problem>
__global__ __launch_bounds__(threads) void mergeKernel(Problem p, int splits, int channels) {
    using Part = Problem::Part;
    __shared__ Part offered[threads];
    pdlWaitAndTrigger();
    const int channel = blockIdx.x * mergedChannels + threadIdx.x % mergedChannels;
    Part whole{};
#pragma unroll 4
    for (int split = threadIdx.x / mergedChannels; split < splits; split += threads / mergedChannels)
        whole.merge(p.parts[std::int64_t{split} * channels + min(channel, channels - 1)]);
    for (int half = threads / 2; half >= mergedChannels; half /= 2) {
        if (threadIdx.x >= half && threadIdx.x < 2 * half) offered[threadIdx.x] = whole;
        __syncthreads();
        if (threadIdx.x < half) whole.merge(offered[threadIdx.x + half]);
    }
    if (threadIdx.x < mergedChannels && channel < channels) p.finish(channel, whole);
}

__global__ __launch_bounds__(threads) void trackKernel(TrackProblem p) {
    pdlWaitAndTrigger();
    bool isFinite = true;
    for (int channel = threadIdx.x; channel < p.channels; channel += threads) isFinite &= p.isFinite(channel);
    if (__syncthreads_and(isFinite) == 0) return;
    for (int channel = threadIdx.x; channel < p.channels; channel += threads) p.track(channel);
}

/// `kernelOf` gives the kernel for an element type and a pack. The matrices are those besides x.
template <class Problem, class KernelOf, class... Matrices>
void launchOver(const CudaQueue& queue, const Batch& batch, const Problem& p, KernelOf kernelOf, Matrices... matrices) {
    withPack(batch.type, allowsWidePacks(batch.type, batch.channels, batch.x, matrices...), [&]<class T, int N>() {
        const int packs = batch.channels / N;
        const auto across = static_cast<int>(std::bit_ceil<unsigned>(std::min(packs, warpLanes)));
        const Grid grid{across, ceilDiv(packs, across), batch.splitRows()};
        launchKernel(queue, kernelOf.template operator()<T, N>(),
                     {std::int64_t{grid.blocksAcross} * batch.splits(), threads}, p, grid);
    });
}

template <class Problem>
void mergeParts(const CudaQueue& queue, const Batch& batch, const Problem& p) {
    launchKernel(queue, mergeKernel<Problem>, {ceilDiv(batch.channels, mergedChannels), threads}, p, batch.splits(),
                 batch.channels);
}

}  // namespace

void launch(const CudaQueue& queue, const StatisticsProblem& p) {
    launchOver(queue, p.batch, p, [&]<class T, int N>() { return momentsKernel<T, N>; });
    mergeParts(queue, p.batch, p);
}

void launch(const CudaQueue& queue, const TrackProblem& p) {
    launchKernel(queue, trackKernel, {.blocks = 1, .threads = threads, .feedsEarlyReads = true}, p);
}

void launch(const CudaQueue& queue, const NormalizeProblem& p) {
    launchOver(queue, p.norm.batch, p, [&]<class T, int N>() { return normalizeKernel<T, N>; }, p.residual, p.y);
}

void launch(const CudaQueue& queue, const ParameterGradientProblem& p) {
    launchOver(queue, p.norm.batch, p, [&]<class T, int N>() { return gradientSumsKernel<T, N>; }, p.dy);
    mergeParts(queue, p.norm.batch, p);
}

void launch(const CudaQueue& queue, const InputGradientProblem& p) {
    launchOver(queue, p.norm.batch, p, [&]<class T, int N>() { return inputGradientKernel<T, N>; }, p.dy, p.dx);
}

}  // namespace keel::kernels::batchnorm
