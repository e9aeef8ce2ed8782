// Chooses a convolution's kernel. The two that need no tensor cores are here, for fp32 and for odd or narrow groups.

#include "Kernels/Convolution/ImplicitGemm.h"
#include "Kernels/Convolution/PlainTile.cuh"
#include "Kernels/Cuda/Activate.cuh"
#include "Kernels/Cuda/TensorMap.cuh"

namespace keel::kernels {
namespace {

using namespace plain;
using Corner = SlidingWindow::Corner;
using Tap = SlidingWindow::Tap;

template <class T>
__device__ void finish(const ConvolutionProblem& p, int place, int feature, float sum) {
    if (place >= p.window.places()) return;
    const std::int64_t index = std::int64_t{place} * p.features() + feature;
    sum += loadPackOrZeros<float, 1>(p.bias, feature)[0];
    sum += loadPackOrZeros<T, 1>(p.residual, index)[0];
    storeElement<T>(p.y, index, activate(p.activation, sum));
}

/// A thread to each feature of four places, for groups too narrow to fill a tile. Depthwise convolution is the usual
/// case.
template <class T>
__global__ __launch_bounds__(threads) void directKernel(ConvolutionProblem p) {
    pdlWaitAndTrigger();
    const auto place = static_cast<int>(gridThread() / p.features() * share);
    if (place >= p.window.places()) return;
    const auto feature = static_cast<int>(gridThread() % p.features());
    const int firstChannel = feature / p.groupFeatures * p.groupChannels;
    Corner corners[share];
#pragma unroll
    for (int i = 0; i < share; ++i) corners[i] = p.window.cornerAt(place + i);

    float sums[share]{};
    std::int64_t k = std::int64_t{feature} * p.filterStride();
    for (int row = 0; row < p.window.down.size; ++row) {
        for (int column = 0; column < p.window.across.size; ++column) {
#pragma unroll 1
            for (int channel = 0; channel < p.groupChannels; ++channel) {
                const Tap tap = p.window.tapAt(row, column, firstChannel + channel);
                const float weight = loadElement<T>(p.filters, k++);
#pragma unroll
                for (int i = 0; i < share; ++i) sums[i] = fmaf(windowElement<T>(p, corners[i], tap), weight, sums[i]);
            }
        }
    }
#pragma unroll
    for (int i = 0; i < share; ++i) finish<T>(p, place + i, feature, sums[i]);
}

template <class T>
__global__ __launch_bounds__(threads) void tiledKernel(ConvolutionProblem p) {
    __shared__ __align__(16) Lines windows;
    __shared__ __align__(16) Lines filters;
    pdlWaitAndTrigger();
    const unsigned tilesAcross = ceilDiv(p.groupFeatures, tileSide);
    const int group = blockIdx.x / tilesAcross % p.groups;
    const int firstFeature = group * p.groupFeatures + blockIdx.x % tilesAcross * tileSide;
    const int endFeature = (group + 1) * p.groupFeatures;
    const int across = threadIdx.x % tileLines;
    const int down = threadIdx.x / tileLines * share;
    const int place = blockIdx.x / tilesAcross / p.groups * tileSide + down;
    Corner corners[share];
#pragma unroll
    for (int i = 0; i < share; ++i) corners[i] = p.window.cornerAt(place + i);

    // Each step's loads are under way while the step before is multiplied.
    Floats<share> nextWindows;
    Floats<share> nextFilters;
    const auto load = [&](int k) {
        const Tap tap = p.tapOf(group, k);
#pragma unroll
        for (int i = 0; i < share; ++i) {
            const std::int64_t feature = firstFeature + down + i;
            nextWindows[i] = windowElement<T>(p, corners[i], tap);
            nextFilters[i] =
                feature < endFeature && k < p.depth() ? loadElement<T>(p.filters, feature * p.filterStride() + k) : 0;
        }
    };
    float sums[share][share]{};
    load(across);
    for (int k = 0; k < p.depth(); k += tileLines) {
        storePack<float, share>(windows[across], down, nextWindows);
        storePack<float, share>(filters[across], down, nextFilters);
        __syncthreads();
        load(k + tileLines + across);
        multiplyLines(sums, windows, down, filters, across * share);
        __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < share * share; ++i) {
        const int feature = firstFeature + across * share + i % share;
        if (feature < endFeature) finish<T>(p, place + i / share, feature, sums[i / share][i % share]);
    }
}

}  // namespace

void launch(const CudaQueue& queue, const ConvolutionProblem& p) {
    if (p.type != DType::F32 && allowsWidePacks(p.type, p.groupFeatures, p.filters, p.bias, p.residual, p.y)) {
        const bool gathers = p.window.channelsFirst || !allowsWidePacks(p.type, p.groupChannels, p.x);
        if (gathers && implicit::suitsStem(p, queue.multiprocessors)) return implicit::launchStem(queue, p);
        const bool onHopper = hasWarpgroups(queue);
        if (onHopper && implicit::canPersist(p) && implicit::repaysPersisting(p, queue.multiprocessors))
            return implicit::launchPersistent(queue, p);
        const implicit::Choice choice = implicit::choose(p, gathers, onHopper, queue.multiprocessors);
        return onHopper ? launchOnWarpgroups(queue, p, choice) : launchOnWarps(queue, p, choice);
    }
    const std::int64_t places = p.window.places();
    withElement(p.type, [&]<class T>() {
        if (p.groupFeatures < tileLines) {
            launchKernel(queue, directKernel<T>, {ceilDiv(ceilDiv(places, share) * p.features(), threads), threads}, p);
        } else {
            const std::int64_t tiles = ceilDiv(places, tileSide) * p.groups * ceilDiv(p.groupFeatures, tileSide);
            launchKernel(queue, tiledKernel<T>, {tiles, threads}, p);
        }
    });
}

}  // namespace keel::kernels
