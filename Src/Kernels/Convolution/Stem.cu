// A network's first layer, whose pixels have too few channels to be copied in packs. A block copies the patch of the
// image under 16 x 16 places to shared memory, padding included. Its warps pick their fragments from there with no
// test of bounds, and the filters stay in shared memory from one patch to the next.

#include <algorithm>

#include "Kernels/Convolution/ImplicitGemm.h"
#include "Kernels/Convolution/Sums.cuh"
#include "Kernels/Reciprocal.h"

namespace keel::kernels::implicit {
namespace {

constexpr int side = 16;
constexpr int warpRows = 2;
constexpr int threads = side / warpRows * warpLanes;
constexpr int residents = 2;
constexpr int tileFeatures = 64;
constexpr int mostDepth = 3 * panelWidth;
constexpr int mostPatchElements = 7168;

template <class T>
struct Shared {
    Panel<T, tileFeatures> filters[mostDepth / panelWidth];
    /// From a window's corner in the patch, for each term of the sum.
    alignas(8) int taps[mostDepth];
    /// [channels, rows, columns], and then a plane of zeros for the terms past the depth.
    std::uint16_t patch[mostPatchElements];
};

std::int64_t patchSide(const WindowAxis& axis) {
    return std::int64_t{side - 1} * axis.stride + (axis.size - 1) * axis.dilation + 1;
}

struct Patches {
    int columns;
    int plane;
    Reciprocal byColumns;
    Reciprocal byPlane;
    int across;
    int inImage;

    explicit Patches(const SlidingWindow& window)
        : columns(static_cast<int>(patchSide(window.across))),
          plane(static_cast<int>(patchSide(window.down)) * columns),
          byColumns(columns),
          byPlane(plane),
          across(ceilDiv(window.across.outputs, side)),
          inImage(ceilDiv(window.down.outputs, side) * across) {}
};

template <class T>
__device__ void prepare(const ConvolutionProblem& p, const Patches& patches, int firstFeature, Shared<T>& shared) {
    const SlidingWindow& window = p.window;
    for (int i = threadIdx.x; i < tileFeatures * mostDepth / pack; i += threads) {
        const int row = i / (mostDepth / pack);
        const int k = i % (mostDepth / pack) * pack;
        const int feature = firstFeature + featureInRow(row);
        copyToShared(packIn(shared.filters[k / panelWidth], row, k % panelWidth / pack),
                     static_cast<const T*>(p.filters) + std::int64_t{feature} * p.filterStride() + k,
                     feature < p.features() && k < p.filterStride());
    }
    const int zeros = window.channels * patches.plane;
    for (int i = threadIdx.x; i < patches.plane; i += threads) shared.patch[zeros + i] = 0;
    if (const int k = threadIdx.x; k < mostDepth) {
        const SlidingWindow::Tap tap = p.tapOf(0, k);
        shared.taps[k] =
            k < p.depth() ? k % window.channels * patches.plane + tap.row * patches.columns + tap.column : zeros;
    }
}

__device__ void loadPatch(const ConvolutionProblem& p, const Patches& patches, int place, std::uint16_t* patch) {
    constexpr int inFlight = 9;
    const SlidingWindow& window = p.window;
    const SlidingWindow::Corner corner = window.cornerAt(place);
    const auto* const x = static_cast<const std::uint16_t*>(p.x) + corner.index;
    const int count = window.channels * patches.plane;
    for (int first = threadIdx.x; first < count; first += inFlight * threads) {
        std::uint16_t elements[inFlight];
#pragma unroll
        for (int i = 0; i < inFlight; ++i) {
            const int index = min(first + i * threads, count - 1);
            const int channel = patches.byPlane.quotientOf(index);
            const int row = patches.byColumns.quotientOf(index - channel * patches.plane);
            const int column = index - channel * patches.plane - row * patches.columns;
            const int offset =
                (row * window.across.inputs + column) * window.pixelStride() + channel * window.channelStride();
            elements[i] = *(window.reaches(corner, {offset, row, column}) ? x + offset : &paddingElement);
        }
#pragma unroll
        for (int i = 0; i < inFlight; ++i) {
            if (first + i * threads < count) patch[first + i * threads] = elements[i];
        }
    }
}

template <class T>
__device__ void multiplyPatch(const ConvolutionProblem& p, const Patches& patches, Shared<T>& shared,
                              Sums<T, tileFeatures> (&sums)[warpRows]) {
    const int lane = laneIndex();
    const int rowStep = p.window.down.stride * patches.columns;
    const int lineStep = 8 * p.window.across.stride;
    const int corner = warpIndex() * warpRows * rowStep + fragmentRow() * p.window.across.stride;
    const auto pairAt = [&](int offset, int2 taps) -> std::uint32_t {
        return shared.patch[corner + offset + taps.x] | shared.patch[corner + offset + taps.y] << 16;
    };
#pragma unroll 1
    for (int k = 0; k < p.depth(); k += 16) {
        const int2 left = reinterpret_cast<const int2&>(shared.taps[k + 2 * fragmentPair()]);
        const int2 right = reinterpret_cast<const int2&>(shared.taps[k + 2 * fragmentPair() + 8]);
        uint4 x[warpRows];
#pragma unroll
        for (int row = 0; row < warpRows; ++row) {
            x[row] = {pairAt(row * rowStep, left), pairAt(row * rowStep + lineStep, left), pairAt(row * rowStep, right),
                      pairAt(row * rowStep + lineStep, right)};
        }
#pragma unroll
        for (int i = 0; i < tileFeatures / 8; i += 2) {
            const uint4 filters = loadMatrices(packIn(shared.filters[k / panelWidth], (i + lane / 16) * 8 + lane % 8,
                                                      k % panelWidth / pack + lane / 8 % 2));
#pragma unroll
            for (int row = 0; row < warpRows; ++row) {
                auto& fragments = reinterpret_cast<float (&)[tileFeatures / 8][4]>(sums[row].values);
                multiplyAdd<T>(fragments[i], x[row], filters.x, filters.y);
                multiplyAdd<T>(fragments[i + 1], x[row], filters.z, filters.w);
            }
        }
    }
}

template <class T>
__global__ __launch_bounds__(threads, residents) void stemKernel(const __grid_constant__ ConvolutionProblem p,
                                                                 const __grid_constant__ Patches patches) {
    __shared__ Shared<T> shared;
    const SlidingWindow& window = p.window;
    const unsigned featureTiles = ceilDiv(p.features(), tileFeatures);
    const Range features{static_cast<int>(blockIdx.x % featureTiles * tileFeatures), p.features()};
    prepare(p, patches, features.begin, shared);
    pdlWaitAndTrigger();

    for (unsigned job = blockIdx.x / featureTiles; job < window.images * patches.inImage;
         job += gridDim.x / featureTiles) {
        const int firstRow = job % patches.inImage / patches.across * side;
        const int firstColumn = job % patches.inImage % patches.across * side;
        const int firstLine = job / patches.inImage * window.down.outputs + firstRow;
        loadPatch(p, patches, firstLine * window.across.outputs + firstColumn, shared.patch);

        const auto placesOf = [&](int row) -> Range {
            if (firstRow + row >= window.down.outputs) return {};
            const int start = (firstLine + row) * window.across.outputs;
            return {start + firstColumn, start + window.across.outputs};
        };
        Sums<T, tileFeatures> sums[]{{p, placesOf(warpIndex() * warpRows), features},
                                     {p, placesOf(warpIndex() * warpRows + 1), features}};
#pragma unroll
        for (auto& row : sums) row.startWithBias();
        awaitSharedCopies();
        multiplyPatch(p, patches, shared, sums);
#pragma unroll
        for (auto& row : sums) {
            row.rectify();
            row.store();
        }
        __syncthreads();
    }
}

}  // namespace

bool suitsStem(const ConvolutionProblem& p, int multiprocessors) {
    const SlidingWindow& window = p.window;
    return p.groups == 1 && p.depth() <= mostDepth && p.residual == nullptr && isReluOrNone(p.activation) &&
           std::min(window.down.outputs, window.across.outputs) > side / 2 &&
           patchSide(window.down) * patchSide(window.across) <= mostPatchElements / (window.channels + 1) &&
           window.images * Patches{window}.inImage >= multiprocessors;
}

void launchStem(const CudaQueue& queue, const ConvolutionProblem& p) {
    const Patches patches{p.window};
    const int featureTiles = ceilDiv(p.features(), tileFeatures);
    const std::int64_t teams =
        std::min(p.window.images * patches.inImage, std::max(residents * queue.multiprocessors / featureTiles, 1));
    withNarrowElement(
        p.type, [&]<class T>() { launchKernel(queue, stemKernel<T>, {teams * featureTiles, threads}, p, patches); });
}

}  // namespace keel::kernels::implicit
