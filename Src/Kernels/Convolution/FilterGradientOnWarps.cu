// The parts of a filter's gradient on the tensor cores. Both operands come a place to a row, which is the axis that is
// summed over, so ldmatrix transposes both.

#include "Kernels/Convolution/FilterGradient.h"
#include "Kernels/Convolution/Sums.cuh"

namespace keel::kernels {
namespace {

using implicit::pack;
using implicit::rowPacks;
using Tap = SlidingWindow::Tap;

constexpr int stepPlaces = FilterGradientProblem::stepPlaces;
constexpr int rowThreads = 4;
constexpr int threads = stepPlaces * rowThreads;
constexpr int stages = 3;
constexpr int tileDepth = 128;
constexpr int warpFeatures = 32;

template <class T, int Features>
struct Stage {
    Panel<T, stepPlaces> dy[Features / panelWidth];
    Panel<T, stepPlaces> windows[tileDepth / panelWidth];
};

template <class T>
__device__ T* packAcross(Panel<T, stepPlaces>* panels, int row, int index) {
    return implicit::packIn(panels[index / rowPacks], row, index % rowPacks);
}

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

/// Fills a stage from `first` on. What lies past the places, the features or the depth arrives as zeros.
template <class T, int Features, bool Gathers>
__device__ void fill(const FilterGradientProblem& p, const Job<Features>& job, const Tap* taps, int first,
                     Stage<T, Features>& stage) {
    const SlidingWindow& window = p.forward.window;
    const int row = threadIdx.x / rowThreads;
    // Odd rows start with the other half of a panel, which keeps neighbouring rows out of each other's banks.
    const auto ownPack = [row](int i) { return (i ^ row % 2) * rowThreads + threadIdx.x % rowThreads; };
    const T* const dy = static_cast<const T*>(p.dy) + std::int64_t{first + row} * p.forward.features();
#pragma unroll
    for (int i = 0; i < Features / pack / rowThreads; ++i) {
        const int feature = job.feature + ownPack(i) * pack;
        copyToShared(packAcross(stage.dy, row, ownPack(i)), dy + feature,
                     first + row < window.places() && feature < job.endFeature);
    }

    constexpr int packs = tileDepth / pack / rowThreads;
    // A gathering warp takes neighbouring places, whose elements are neighbours too.
    const int windowRow = Gathers ? threadIdx.x % stepPlaces : row;
    const SlidingWindow::Corner corner = window.cornerAt(first + windowRow);
    const auto* const x = static_cast<const std::uint16_t*>(p.forward.x) + corner.index;
#pragma unroll
    for (int i = 0; i < packs; ++i) {
        if constexpr (Gathers) {
            const int index = i * rowThreads + threadIdx.x / stepPlaces;
            const auto element = [&](int j) -> std::uint32_t {
                const Tap tap = taps[index * pack + j];
                return *(window.reaches(corner, tap) ? x + tap.index : &implicit::paddingElement);
            };
            const auto pair = [&](int j) { return element(j) | element(j + 1) << 16; };
            *reinterpret_cast<uint4*>(packAcross(stage.windows, windowRow, index)) = {pair(0), pair(2), pair(4),
                                                                                      pair(6)};
        } else {
            const Tap tap = taps[ownPack(i) * pack];
            copyToShared(packAcross(stage.windows, row, ownPack(i)), x + tap.index, window.reaches(corner, tap));
        }
    }
}

template <class T, int Features, bool Gathers>
__global__ __launch_bounds__(threads, 2) void partsKernel(const __grid_constant__ FilterGradientProblem p) {
    constexpr int warpsDown = Features / warpFeatures;
    constexpr int warpDepth = tileDepth * warpsDown * warpLanes / threads;
    extern __shared__ __align__(1024) uint4 memory[];
    auto* const ring = reinterpret_cast<Stage<T, Features>*>(memory);
    auto* const taps = reinterpret_cast<Tap*>(ring + stages);
    const Job<Features> job{p.forward};
    if (threadIdx.x < tileDepth) taps[threadIdx.x] = p.forward.tapOf(job.group, job.k + threadIdx.x);
    __syncthreads();
    pdlWaitAndTrigger();

    const int lane = laneIndex();
    const int warpFeature = warpIndex() % warpsDown * warpFeatures;
    const int warpK = warpIndex() / warpsDown * warpDepth;
    const FilterGradientProblem::Split split = p.splitAt(job.split);
    const int steps = max(ceilDiv(split.end - split.begin, stepPlaces), 0);
    float sums[warpFeatures / 16][warpDepth / 8][4]{};
#pragma unroll 1
    for (int step = 1 - stages; step < steps; ++step) {
        awaitCopyGroups<stages - 2>(stages - 2);
        __syncthreads();  // This step's stage is full, and nobody still reads the last one's.
        if (const int ahead = step + stages - 1; ahead < steps)
            fill<T, Features, Gathers>(p, job, taps, split.begin + ahead * stepPlaces, ring[ahead % stages]);
        closeCopyGroup();
        if (step < 0) continue;

        Stage<T, Features>& stage = ring[step % stages];
#pragma unroll
        for (int place = 0; place < stepPlaces; place += 16) {
            uint4 dy[warpFeatures / 16];
#pragma unroll
            for (int i = 0; i < warpFeatures / 16; ++i) {
                dy[i] = loadMatrices<true>(
                    packAcross(stage.dy, place + lane / 16 * 8 + lane % 8, warpFeature / pack + 2 * i + lane / 8 % 2));
            }
#pragma unroll
            for (int j = 0; j < warpDepth / 8; j += 2) {
                const uint4 x =
                    loadMatrices<true>(packAcross(stage.windows, place + lane % 16, warpK / pack + j + lane / 16));
#pragma unroll
                for (int i = 0; i < warpFeatures / 16; ++i) {
                    multiplyAdd<T>(sums[i][j], dy[i], x.x, x.y);
                    multiplyAdd<T>(sums[i][j + 1], dy[i], x.z, x.w);
                }
            }
        }
    }

#pragma unroll
    for (int line = 0; line < warpFeatures / 8; ++line) {
        const int feature = job.feature + warpFeature + line * 8 + fragmentRow();
#pragma unroll
        for (int j = 0; j < warpDepth / 8; ++j) {
            const int k = job.k + warpK + j * 8 + 2 * fragmentPair();
            const float* const pair = &sums[line / 2][j][line % 2 * 2];
            if (feature < job.endFeature && k < p.forward.depth())
                *reinterpret_cast<float2*>(p.partOf(job.split, feature) + k) = {pair[0], pair[1]};
        }
    }
}

template <class T, int Features, bool Gathers>
void launchParts(const CudaQueue& queue, const FilterGradientProblem& p) {
    const ConvolutionProblem& sizes = p.forward;
    const std::int64_t tiles =
        std::int64_t{sizes.groups} * ceilDiv(sizes.groupFeatures, Features) * ceilDiv(sizes.depth(), tileDepth);
    launchKernel(queue, partsKernel<T, Features, Gathers>,
                 {.blocks = tiles * p.splits,
                  .threads = threads,
                  .sharedBytes = stages * sizeof(Stage<T, Features>) + tileDepth * sizeof(Tap)},
                 p);
}

}  // namespace

void multiplyPartsOnWarps(const CudaQueue& queue, const FilterGradientProblem& p) {
    const ConvolutionProblem& sizes = p.forward;
    const bool gathers = sizes.window.channelsFirst || !allowsWidePacks(sizes.type, sizes.groupChannels, sizes.x);
    withNarrowElement(sizes.type, [&]<class T>() {
        if (gathers) return launchParts<T, 64, true>(queue, p);
        (sizes.groupFeatures > 64 ? launchParts<T, 128, false> : launchParts<T, 64, false>)(queue, p);
    });
}

}  // namespace keel::kernels
