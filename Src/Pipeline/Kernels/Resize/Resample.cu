// A batch takes two launches. The first fills the samples' tables. In the second a block makes one tile of output: its
// warps filter down the source's columns into a strip of shared memory, and then each thread filters along the strip,
// for one element of every row. A tile that needs more of the source than a strip holds takes several in turn.

#include <climits>

#include "Devices/Cuda/Launch.cuh"
#include "Kernels/Cuda/Reduce.cuh"
#include "Pipeline/Kernels/Batch/Elements.h"
#include "Pipeline/Kernels/Resize/Resample.h"

namespace keel::kernels {
namespace {

constexpr int threads = 256;
constexpr int warps = threads / warpLanes;
constexpr int blocksPerMultiprocessor = 4;
constexpr int rowsPerWarp = 2;
constexpr int tileRows = warps * rowsPerWarp;
constexpr int stripWidth = 512;
constexpr int elementsPerLane = 4;

template <class Weight>
using Strip = Weight[tileRows][stripWidth];

template <class Axis>
__global__ void prepare(const TiledResampling<Axis>* samples, int* sampleOfTile) {
    pdlWaitAndTrigger();
    const TiledResampling<Axis> sample = samples[blockIdx.x];
    tabulate(sample.y, sample.rows, threadIdx.x, threads);
    tabulate(sample.x, sample.columns, threadIdx.x, threads);
    for (std::int64_t tile = sample.firstTile + threadIdx.x; tile < sample.endTile; tile += threads) {
        sampleOfTile[tile] = blockIdx.x;
    }
}

/// The least range that covers every thread's. It is a barrier.
__device__ int2 hullOf(int begin, int end) {
    __shared__ int2 ofWarps[warps];
    const int2 own{__reduce_min_sync(wholeWarp, begin), __reduce_max_sync(wholeWarp, end)};
    if (laneIndex() == 0) ofWarps[warpIndex()] = own;
    __syncthreads();
    const int2 other = ofWarps[threadIdx.x % warps];
    return {__reduce_min_sync(wholeWarp, other.x), __reduce_max_sync(wholeWarp, other.y)};
}

/// What a pass makes of a weighted sum.
__device__ float finished(float sum) {
    return sum;
}

__device__ int finished(int sum) {
    constexpr int bits = PillowAxis::fractionBits;
    return min(max((sum + (1 << (bits - 1))) >> bits, 0), UINT8_MAX);
}

/// The source rows that make one row of the strip.
template <class From, class Weight>
struct RowTaps {
    const From* first;
    const Weight* weights;
};

/// Fills `Count` elements of each of the warp's rows, a warp's width apart. All loads of a tap are in flight together.
template <int Count, class From, class Weight>
__device__ void sumDown(const RowTaps<From, Weight> (&rows)[rowsPerWarp], int taps, int stride, int column,
                        Strip<Weight>& strip) {
    Weight sums[rowsPerWarp][Count] = {};
    std::int64_t offset = column;
#pragma unroll 1
    for (int tap = 0; tap < taps; ++tap, offset += stride) {
        for (int row = 0; row < rowsPerWarp; ++row) {
            const Weight weight = __ldg(rows[row].weights + tap);
            const From* const from = rows[row].first + offset;
            for (int k = 0; k < Count; ++k) sums[row][k] += weight * __ldg(from + k * warpLanes);
        }
    }
    for (int row = 0; row < rowsPerWarp; ++row) {
        for (int k = 0; k < Count; ++k)
            strip[warpIndex() * rowsPerWarp + row][column + k * warpLanes] = finished(sums[row][k]);
    }
}

template <class From, class Weight>
__device__ void filterDown(const RowTaps<From, Weight> (&rows)[rowsPerWarp], int taps, int stride, int count,
                           Strip<Weight>& strip) {
    constexpr int run = elementsPerLane * warpLanes;
    int done = 0;
#pragma unroll 1
    for (; done + run <= count; done += run) sumDown<elementsPerLane>(rows, taps, stride, done + laneIndex(), strip);
#pragma unroll 1
    for (int column = done + laneIndex(); column < count; column += warpLanes) {
        sumDown<1>(rows, taps, stride, column, strip);
    }
}

/// What convertElement gives, without its branches.
template <class To, class Weight>
__device__ To pixelOf(Weight value) {
    if constexpr (std::is_same_v<To, float> || std::is_integral_v<Weight>) {
        return value;
    } else {
        const int whole = __float2int_rz(__fadd_rz(value, std::is_signed_v<To> ? copysignf(0.5F, value) : 0.5F));
        return static_cast<To>(min(max(whole, int{smallestOf<To>}), int{largestOf<To>}));
    }
}

template <class Axis, class From, class To>
__global__ __launch_bounds__(threads, blocksPerMultiprocessor) void resampleTiles(const TiledResampling<Axis>* samples,
                                                                                  const int* sampleOfTile) {
    using Weight = Axis::Weight;
    __shared__ Strip<Weight> strip;
    pdlWaitAndTrigger();
    const TiledResampling<Axis>& sample = samples[sampleOfTile[blockIdx.x]];
    const TapTable<Weight> rows = sample.rows;
    const TapTable<Weight> columns = sample.columns;
    const int channels = sample.channels;
    const int sourceWidth = sample.x.sourceExtent * channels;
    const int width = sample.x.extent * channels;

    const auto tile = static_cast<unsigned>(blockIdx.x - sample.firstTile);
    const unsigned tilesAcross = ceilDiv(width, threads);
    const unsigned tilesDown = ceilDiv(sample.y.extent, tileRows);
    const std::int64_t frame = tile / tilesAcross / tilesDown;
    const int top = tile / tilesAcross % tilesDown * tileRows;
    const int height = min(tileRows, sample.y.extent - top);
    const int element = tile % tilesAcross * threads + threadIdx.x;
    const From* const from = static_cast<const From*>(sample.from) + frame * sample.y.sourceExtent * sourceWidth;

    // This thread's taps are at next, next + channels and so on, up to last. Spare threads repeat the row's end.
    const int x = min(element, width - 1) / channels;
    const Weight* weight = columns.weights + std::int64_t{x} * columns.taps;
    int next = (columns.first[x] - x) * channels + min(element, width - 1);
    const int last = next + (columns.taps - 1) * channels;

    Weight sums[tileRows] = {};
    for (bool isLastStrip = false; !isLastStrip;) {
        const int2 needed = hullOf(next <= last ? next : INT_MAX, last + 1);
        const int count = min(needed.y - needed.x, stripWidth);
        isLastStrip = needed.x + count == needed.y;

        RowTaps<From, Weight> own[rowsPerWarp];
        for (int row = 0; row < rowsPerWarp; ++row) {
            const std::int64_t y = top + min(warpIndex() * rowsPerWarp + row, height - 1);
            own[row] = {from + std::int64_t{__ldg(rows.first + y)} * sourceWidth + needed.x,
                        rows.weights + y * rows.taps};
        }
        filterDown(own, rows.taps, sourceWidth, count, strip);
        __syncthreads();
#pragma unroll 1
        for (const int end = min(last + 1, needed.x + count); next < end; next += channels) {
            const Weight factor = __ldg(weight++);
#pragma unroll
            for (int row = 0; row < tileRows; ++row) sums[row] += factor * strip[row][next - needed.x];
        }
    }

    if (element >= width) return;
    To* to = static_cast<To*>(sample.to) + (frame * sample.y.extent + top) * width + element;
#pragma unroll
    for (int row = 0; row < tileRows; ++row, to += width) {
        if (row < height) *to = pixelOf<To>(finished(sums[row]));
    }
}

template <class Axis>
void resample(const CudaQueue& queue, Scratchpad& scratchpad, const ResampleProblem<Axis>& problem) {
    using Weight = Axis::Weight;
    if (problem.samples.empty()) return;
    const auto samples = tile<MemoryKind::Device>(scratchpad, problem.samples, tileRows, threads);
    const std::int64_t tiles = samples.back().endTile;
    int* const sampleOfTile = scratchpad.allocateGpu<int>(tiles);
    const TiledResampling<Axis>* const onGpu = scratchpad.toGpu(samples);

    launchKernel(queue, prepare<Axis>, {std::ssize(samples), threads}, onGpu, sampleOfTile);
    withPixelOf<Weight>(problem.fromType, [&]<class From>(From) {
        withPixelOf<Weight>(problem.toType, [&]<class To>(To) {
            if constexpr (std::is_same_v<From, To> || std::is_same_v<From, float> || std::is_same_v<To, float>) {
                launchKernel(queue, resampleTiles<Axis, From, To>, {tiles, threads}, onGpu, sampleOfTile);
            }
        });
    });
}

}  // namespace

void launch(const CudaQueue& queue, Scratchpad& scratchpad, const ResampleProblem<ResampledAxis>& problem) {
    resample(queue, scratchpad, problem);
}

void launch(const CudaQueue& queue, Scratchpad& scratchpad, const ResampleProblem<PillowAxis>& problem) {
    resample(queue, scratchpad, problem);
}

}  // namespace keel::kernels
