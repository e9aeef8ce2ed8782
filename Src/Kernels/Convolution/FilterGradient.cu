// Chooses the kernel for the parts of a filter's gradient, and adds them up. The two that need no tensor cores are
// here.

#include "Kernels/Convolution/FilterGradient.h"
#include "Kernels/Convolution/PlainTile.cuh"
#include "Kernels/Cuda/Packs.cuh"
#include "Kernels/Cuda/TensorMap.cuh"

namespace keel::kernels {
namespace {

using namespace plain;
using Corner = SlidingWindow::Corner;
using Tap = SlidingWindow::Tap;

/// A thread to each sum, for groups too narrow to fill a tile. Neighbours have neighbouring features.
template <class T>
__global__ __launch_bounds__(threads) void directKernel(FilterGradientProblem p) {
    pdlWaitAndTrigger();
    const ConvolutionProblem& sizes = p.forward;
    const WindowAxis& across = sizes.window.across;
    const auto [term, feature] = placeOfThread<1>(sizes.features());
    const auto split = static_cast<int>(term / sizes.depth());
    const auto k = static_cast<int>(term % sizes.depth());
    if (split >= p.splits) return;
    const Tap tap = sizes.tapOf(static_cast<int>(feature) / sizes.groupFeatures, k);
    const std::int64_t placeStep = std::int64_t{across.stride} * sizes.window.pixelStride();

    float sum = 0;
    for (auto [place, end] = p.splitAt(split); place < end;) {
        const Corner first = sizes.window.cornerAt(place);
        const int inLine = min(across.outputs - place % across.outputs, end - place);
#pragma unroll 4
        for (int i = 0; i < inLine; ++i, ++place) {
            const Corner corner{first.index + i * placeStep, first.row, first.column + i * across.stride};
            sum = fmaf(windowElement<T>(sizes, corner, tap),
                       loadElement<T>(p.dy, std::int64_t{place} * sizes.features() + feature), sum);
        }
    }
    p.partOf(split, static_cast<int>(feature))[k] = sum;
}

template <class T>
__global__ __launch_bounds__(threads) void tiledKernel(FilterGradientProblem p) {
    __shared__ __align__(16) Lines gradients;
    __shared__ __align__(16) Lines windows;
    pdlWaitAndTrigger();
    const ConvolutionProblem& sizes = p.forward;
    const unsigned tilesAcross = ceilDiv(sizes.depth(), tileSide);
    const unsigned tilesDown = ceilDiv(sizes.groupFeatures, tileSide);
    const int group = blockIdx.x / tilesAcross / tilesDown % sizes.groups;
    const int split = blockIdx.x / tilesAcross / tilesDown / sizes.groups;
    const int firstFeature = group * sizes.groupFeatures + blockIdx.x / tilesAcross % tilesDown * tileSide;
    const int endFeature = (group + 1) * sizes.groupFeatures;
    const int line = threadIdx.x / tileLines;
    const int across = threadIdx.x % tileLines * share;
    const int k = blockIdx.x % tilesAcross * tileSide + across;
    Tap taps[share];
#pragma unroll
    for (int i = 0; i < share; ++i) taps[i] = sizes.tapOf(group, k + i);

    // Each step's loads are under way while the step before is multiplied.
    Floats<share> nextGradients;
    Floats<share> nextWindows;
    const auto load = [&](int place) {
        const Corner corner = sizes.window.cornerAt(place);
#pragma unroll
        for (int i = 0; i < share; ++i) {
            const int feature = firstFeature + across + i;
            nextWindows[i] = windowElement<T>(sizes, corner, taps[i]);
            nextGradients[i] = feature < endFeature && place < sizes.window.places()
                                   ? loadElement<T>(p.dy, std::int64_t{place} * sizes.features() + feature)
                                   : 0;
        }
    };
    const FilterGradientProblem::Split places = p.splitAt(split);
    float sums[share][share]{};
    load(places.begin + line);
    for (int place = places.begin; place < places.end; place += tileLines) {
        storePack<float, share>(gradients[line], across, nextGradients);
        storePack<float, share>(windows[line], across, nextWindows);
        __syncthreads();
        load(place + tileLines + line);
        multiplyLines(sums, gradients, line * share, windows, across);
        __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < share; ++i) {
        const int feature = firstFeature + line * share + i;
        if (feature < endFeature && k < sizes.depth())
            storePack<float, share>(p.partOf(split, feature), k, {sums[i][0], sums[i][1], sums[i][2], sums[i][3]});
    }
}

__global__ void addPartsKernel(FilterGradientProblem p, FilterLayout layout) {
    pdlWaitAndTrigger();
    const auto [feature, k] = placeOfThread<1>(p.forward.depth());
    if (feature >= p.forward.features()) return;
    float sum = 0;
#pragma unroll 16
    for (int split = 0; split < p.splits; ++split) sum += p.partOf(split, static_cast<int>(feature))[k];
    const std::int64_t index = layout.indexOf(p.forward, feature, k);
    p.gradient[index] = sum + loadPackOrZeros<float, 1>(p.addend, index)[0];
}

}  // namespace

void launch(const CudaQueue& queue, const FilterGradientProblem& p) {
    const ConvolutionProblem& sizes = p.forward;
    const std::int64_t sums = std::int64_t{sizes.features()} * sizes.depth();
    if (sizes.type != DType::F32 && allowsWidePacks(sizes.type, sizes.groupFeatures, p.dy)) {
        (hasWarpgroups(queue) ? filters::launchOnWarpgroups : filters::launchOnWarps)(queue, p);
    } else {
        withElement(sizes.type, [&]<class T>() {
            if (sizes.groupFeatures < tileLines)
                return launchKernel(queue, directKernel<T>, {ceilDiv(sums * p.splits, threads), threads}, p);
            const std::int64_t tiles =
                std::int64_t{sizes.groups} * ceilDiv(sizes.groupFeatures, tileSide) * ceilDiv(sizes.depth(), tileSide);
            launchKernel(queue, tiledKernel<T>, {tiles * p.splits, threads}, p);
        });
    }
    launchKernel(queue, addPartsKernel, threadPerPack(sums), p, FilterLayout::stored(sizes));
}

}  // namespace keel::kernels
