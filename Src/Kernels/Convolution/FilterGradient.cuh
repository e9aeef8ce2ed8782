#pragma once

#include "Kernels/Convolution/FilterGradient.h"
#include "Kernels/Convolution/Sums.cuh"

// The parts of a filter's gradient on the tensor cores. Both operands come a place to a row, which is the axis that is
// summed over, so both are transposed on their way out of shared memory.
//
// `Product` has what differs between Hopper and the other cards: a warp's share of the sums, and how it multiplies.
namespace keel::kernels::filters {

using implicit::pack;
using implicit::rowPacks;
using Tap = SlidingWindow::Tap;

inline constexpr int stepPlaces = FilterGradientProblem::stepPlaces;
inline constexpr int threads = 256;
inline constexpr int stages = 3;
inline constexpr int tileDepth = 128;

template <class T, int Features>
struct Stage {
    Panel<T, stepPlaces> dy[Features / panelWidth];
    Panel<T, stepPlaces> windows[tileDepth / panelWidth];
};

template <class T>
__device__ T* packAcross(Panel<T, stepPlaces>* panels, int row, int index) {
    return implicit::packIn(panels[index / rowPacks], row, index % rowPacks);
}

/// The left-hand fragment for 16 places and 16 features.
template <class T>
__device__ uint4 loadGradients(Panel<T, stepPlaces>* dy, int place, int feature) {
    const int lane = laneIndex();
    return loadMatrices<true>(packAcross(dy, place + lane / 16 * 8 + lane % 8, feature / pack + lane / 8 % 2));
}

/// A thread's sums, as mma.sync fragments, for warps that each have so many of a tile's features.
template <int Features, int WarpFeatures>
struct WarpSums {
    static constexpr int warpsDown = Features / WarpFeatures;
    static constexpr int depth = tileDepth * warpsDown * warpLanes / threads;
    static constexpr int count = WarpFeatures * depth / warpLanes;

    __device__ static int feature() { return warpIndex() % warpsDown * WarpFeatures; }
    __device__ static int k() { return warpIndex() / warpsDown * depth; }

    float sums[count]{};
};

/// A block's work. The tiles of one split run together, so its places are read from memory once.
template <int Features>
struct Job {
    int k;
    int feature;
    int endFeature;
    int group;
    int split;

    __device__ explicit Job(const ConvolutionProblem& p) {
        const unsigned tilesAcross = ceilDiv(p.depth(), tileDepth);
        const unsigned tilesDown = ceilDiv(p.groupFeatures, Features);
        const unsigned line = blockIdx.x / tilesAcross;
        k = blockIdx.x % tilesAcross * tileDepth;
        group = line / tilesDown % p.groups;
        split = line / tilesDown / p.groups;
        feature = group * p.groupFeatures + line % tilesDown * Features;
        endFeature = (group + 1) * p.groupFeatures;
    }
};

/// For windows whose channels do not come in packs. A warp takes neighbouring places, whose elements are neighbours
/// too.
template <class T>
__device__ void gather(const ConvolutionProblem& p, const Tap* taps, int first, Panel<T, stepPlaces>* windows) {
    const int row = threadIdx.x % stepPlaces;
    const SlidingWindow::Corner corner = p.window.cornerAt(first + row);
    const auto* const x = static_cast<const std::uint16_t*>(p.x) + corner.index;
#pragma unroll
    for (int i = 0; i < tileDepth / pack; i += threads / stepPlaces) {
        const int index = i + threadIdx.x / stepPlaces;
        const auto element = [&](int j) -> std::uint32_t {
            const Tap tap = taps[index * pack + j];
            return *(p.window.reaches(corner, tap) ? x + tap.index : &implicit::paddingElement);
        };
        const auto pair = [&](int j) { return element(j) | element(j + 1) << 16; };
        *reinterpret_cast<uint4*>(packAcross(windows, row, index)) = {pair(0), pair(2), pair(4), pair(6)};
    }
}

/// Fills a stage from `first` on. What lies past the places, the features or the depth arrives as zeros.
template <class T, int Features, bool Gathers>
__device__ void fill(const FilterGradientProblem& p, const Job<Features>& job, const Tap* taps, int first,
                     Stage<T, Features>& stage) {
    const SlidingWindow& window = p.forward.window;
    const int ownPack = threadIdx.x % rowPacks;
#pragma unroll
    for (int top = 0; top < stepPlaces; top += threads / rowPacks) {
        const int row = top + threadIdx.x / rowPacks;
        const T* const dy = static_cast<const T*>(p.dy) + std::int64_t{first + row} * p.forward.features();
#pragma unroll
        for (int i = 0; i < Features / panelWidth; ++i) {
            const int feature = job.feature + i * panelWidth + ownPack * pack;
            copyToShared(implicit::packIn(stage.dy[i], row, ownPack), dy + feature,
                         first + row < window.places() && feature < job.endFeature);
        }
        if constexpr (!Gathers) {
            const SlidingWindow::Corner corner = window.cornerAt(first + row);
#pragma unroll
            for (int i = 0; i < tileDepth / panelWidth; ++i) {
                const Tap tap = taps[i * panelWidth + ownPack * pack];
                copyToShared(implicit::packIn(stage.windows[i], row, ownPack),
                             static_cast<const T*>(p.forward.x) + corner.index + tap.index,
                             window.reaches(corner, tap));
            }
        }
    }
    if constexpr (Gathers) gather(p.forward, taps, first, stage.windows);
}

template <template <class, int> class Product, class T, int Features, bool Gathers>
__global__ __launch_bounds__(threads, 2) void partsKernel(const __grid_constant__ FilterGradientProblem p) {
    extern __shared__ __align__(1024) uint4 memory[];
    auto* const ring = reinterpret_cast<Stage<T, Features>*>(memory);
    auto* const taps = reinterpret_cast<Tap*>(ring + stages);
    const Job<Features> job{p.forward};
    if (threadIdx.x < tileDepth) taps[threadIdx.x] = p.forward.tapOf(job.group, job.k + threadIdx.x);
    __syncthreads();
    pdlWaitAndTrigger();

    const FilterGradientProblem::Split split = p.splitAt(job.split);
    const int steps = ceilDiv(split.end - split.begin, stepPlaces);
    const auto startFilling = [&](int step) {
        if (step < steps)
            fill<T, Features, Gathers>(p, job, taps, split.begin + step * stepPlaces, ring[step % stages]);
        closeCopyGroup();
    };
#pragma unroll 1
    for (int step = 0; step < stages - 1; ++step) startFilling(step);
    Product<T, Features> product;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
        awaitCopyGroups<stages - 2>(stages - 2);
        product.publishCopies();
        __syncthreads();  // This step's stage is full, and nobody still reads the last one's.
        product.multiply(ring[step % stages], [&] { startFilling(step + stages - 1); });
    }

    constexpr int fragmentsAcross = Product<T, Features>::depth / 8;
#pragma unroll
    for (int i = 0; i < Product<T, Features>::count; i += 2) {
        const int fragment = i / 4;
        const int feature =
            job.feature + product.feature() + fragment / fragmentsAcross * 16 + i % 4 * 4 + fragmentRow();
        const int k = job.k + product.k() + fragment % fragmentsAcross * 8 + 2 * fragmentPair();
        if (feature < job.endFeature && k < p.forward.depth())
            *reinterpret_cast<float2*>(p.partOf(job.split, feature) + k) = {product.sums[i], product.sums[i + 1]};
    }
}

template <template <class, int> class Product, class T, int Features, bool Gathers>
void launchParts(const CudaQueue& queue, const FilterGradientProblem& p) {
    const ConvolutionProblem& sizes = p.forward;
    const std::int64_t tiles =
        std::int64_t{sizes.groups} * ceilDiv(sizes.groupFeatures, Features) * ceilDiv(sizes.depth(), tileDepth);
    launchKernel(queue, partsKernel<Product, T, Features, Gathers>,
                 {.blocks = tiles * p.splits,
                  .threads = threads,
                  .sharedBytes = stages * sizeof(Stage<T, Features>) + tileDepth * sizeof(Tap)},
                 p);
}

template <template <class, int> class Product>
void launchWith(const CudaQueue& queue, const FilterGradientProblem& p) {
    const ConvolutionProblem& sizes = p.forward;
    const bool gathers = sizes.window.channelsFirst || !allowsWidePacks(sizes.type, sizes.groupChannels, sizes.x);
    withNarrowElement(sizes.type, [&]<class T>() {
        if (gathers) return launchParts<Product, T, 64, true>(queue, p);
        (sizes.groupFeatures > 64 ? launchParts<Product, T, 128, false> : launchParts<Product, T, 64, false>)(queue, p);
    });
}

}  // namespace keel::kernels::filters
