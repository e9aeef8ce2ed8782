#include "Kernels/Convolution/Phases.h"
#include "Kernels/Cuda/Packs.cuh"

namespace keel::kernels {
namespace {

template <class T, int N>
__global__ void interleaveKernel(InterleaveProblem p) {
    pdlWaitAndTrigger();
    const SlidingWindow& window = p.phases.window;
    const auto [number, channel] = placeOfThread<N>(window.channels);
    if (number >= window.pixels()) return;
    const SlidingWindow::Pixel pixel = window.pixelAt(static_cast<unsigned>(number));
    const std::int64_t from = p.phases.indexOf(pixel);
    const std::int64_t to = window.indexOf(pixel) + channel * window.channelStride();
    Floats<N> sum = loadPackOrZeros<T, N>(from < 0 ? nullptr : p.parts, from + channel);
    const Floats<N> addend = loadPackOrZeros<T, N>(p.addend, to);
#pragma unroll
    for (int i = 0; i < N; ++i) sum[i] += addend[i];
    storePack<T, N>(p.y, to, sum);
}

}  // namespace

void launch(const CudaQueue& queue, const InterleaveProblem& p) {
    const SlidingWindow& window = p.phases.window;
    const bool isWide = !window.channelsFirst && allowsWidePacks(p.type, window.channels, p.parts, p.addend, p.y);
    withPack(p.type, isWide, [&]<class T, int N>() {
        launchKernel(queue, interleaveKernel<T, N>, threadPerPack(window.elements() / N), p);
    });
}

}  // namespace keel::kernels
