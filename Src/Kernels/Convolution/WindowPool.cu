// A thread to each pack of the result. Neighbouring windows meet in the caches.

#include <cmath>

#include "Devices/Cuda/Elements.cuh"
#include "Devices/Cuda/Launch.cuh"
#include "Kernels/Convolution/WindowPool.h"

namespace keel::kernels {
namespace {

constexpr int threads = 256;

template <class T, int N>
__global__ __launch_bounds__(threads) void windowPoolKernel(WindowPoolProblem p) {
    pdlWaitAndTrigger();
    const SlidingWindow& window = p.window;
    const int packs = window.channels / N;
    const std::int64_t place = gridThread() / packs;
    if (place >= window.places()) return;
    const auto channel = static_cast<int>(gridThread() - place * packs) * N;
    const SlidingWindow::Corner corner = window.cornerAt(static_cast<unsigned>(place));

    const float identity = p.averages ? 0 : -INFINITY;
    Floats<N> result;
#pragma unroll
    for (int i = 0; i < N; ++i) result[i] = identity;
    for (int row = 0; row < window.down.size; ++row) {
#pragma unroll 3
        for (int column = 0; column < window.across.size; ++column) {
            // Padding reads the first pack and drops it, so that no branch keeps the loads apart.
            const SlidingWindow::Tap tap = window.tapAt(row, column, channel);
            const bool isInside = window.reaches(corner, tap);
            const Floats<N> pack = loadPack<T, N>(p.x, isInside ? corner.index + tap.index : 0);
#pragma unroll
            for (int i = 0; i < N; ++i) {
                const float value = isInside ? pack[i] : identity;
                result[i] = p.averages ? result[i] + value : value > result[i] || isnan(value) ? value : result[i];
            }
        }
    }
#pragma unroll
    for (int i = 0; i < N; ++i) result[i] *= p.scale();
    storePack<T, N>(p.y, gridThread() * N, result);
}

}  // namespace

void launch(const CudaQueue& queue, const WindowPoolProblem& p) {
    withPack(p.type, allowsWidePacks(p.type, p.window.channels, p.x, p.y), [&]<class T, int N>() {
        const std::int64_t packs = std::int64_t{p.window.places()} * (p.window.channels / N);
        launchKernel(queue, windowPoolKernel<T, N>, {ceilDiv(packs, threads), threads}, p);
    });
}

}  // namespace keel::kernels
