// A thread to each pack of the result. Neighbouring windows meet in the caches.

#include <cmath>

#include "Devices/Cuda/Elements.cuh"
#include "Devices/Cuda/Launch.cuh"
#include "Kernels/Convolution/WindowPool.h"
#include "Kernels/Cuda/Packs.cuh"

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

template <int N>
struct alignas(N > 1 ? 16 : 4) Winners {
    std::int32_t taps[N];
};

template <class T, int N>
__global__ void winnersKernel(WindowPoolGradientProblem p) {
    pdlWaitAndTrigger();
    const SlidingWindow& window = p.forward.window;
    const auto [place, channel] = placeOfThread<N>(window.channels);
    if (place >= window.places()) return;
    const SlidingWindow::Corner corner = window.cornerAt(static_cast<unsigned>(place));

    Winners<N> winners;
    Floats<N> largest{};
    bool isFirst = true;
    for (int row = 0; row < window.down.size; ++row) {
        for (int column = 0; column < window.across.size; ++column) {
            const SlidingWindow::Tap tap = window.tapAt(row, column, static_cast<int>(channel));
            if (!window.reaches(corner, tap)) continue;
            const Floats<N> pack = loadPack<T, N>(p.forward.x, corner.index + tap.index);
#pragma unroll
            for (int i = 0; i < N; ++i) {
                if (isFirst || pack[i] > largest[i] || isnan(pack[i])) {
                    largest[i] = pack[i];
                    winners.taps[i] = row * window.across.size + column;
                }
            }
            isFirst = false;
        }
    }
    reinterpret_cast<Winners<N>*>(p.winners)[gridThread()] = winners;
}

template <class T, int N>
__global__ void poolGradientKernel(WindowPoolGradientProblem p) {
    pdlWaitAndTrigger();
    const SlidingWindow& window = p.forward.window;
    const Place own = placeOfThread<N>(window.channels);
    if (own.row >= window.pixels()) return;

    Floats<N> sum{};
    p.forWindowsOver(window.pixelAt(static_cast<unsigned>(own.row)), [&](std::int64_t index, int tap) {
        const Floats<N> dy = loadPack<T, N>(p.dy, index + own.column);
        Winners<N> winners{};
        if (!p.forward.averages) winners = *reinterpret_cast<const Winners<N>*>(p.winners + index + own.column);
#pragma unroll
        for (int i = 0; i < N; ++i) sum[i] += p.forward.averages || winners.taps[i] == tap ? dy[i] : 0;
    });
#pragma unroll
    for (int i = 0; i < N; ++i) sum[i] *= p.forward.scale();
    storePack<T, N>(p.dx, gridThread() * N, sum);
}

}  // namespace

void launch(const CudaQueue& queue, const WindowPoolProblem& p) {
    withPack(p.type, allowsWidePacks(p.type, p.window.channels, p.x, p.y), [&]<class T, int N>() {
        const std::int64_t packs = std::int64_t{p.window.places()} * (p.window.channels / N);
        launchKernel(queue, windowPoolKernel<T, N>, {ceilDiv(packs, threads), threads}, p);
    });
}

void launch(const CudaQueue& queue, const WindowPoolGradientProblem& p) {
    const SlidingWindow& window = p.forward.window;
    const bool isWide = allowsWidePacks(p.forward.type, window.channels, p.forward.x, p.winners, p.dy, p.dx);
    withPack(p.forward.type, isWide, [&]<class T, int N>() {
        const std::int64_t packs = window.channels / N;
        if (!p.forward.averages) launchKernel(queue, winnersKernel<T, N>, threadPerPack(window.places() * packs), p);
        launchKernel(queue, poolGradientKernel<T, N>, threadPerPack(window.pixels() * packs), p);
    });
}

}  // namespace keel::kernels
