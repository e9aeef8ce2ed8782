#include <algorithm>
#include <cstdint>
#include <limits>

#include "Compute/ThreadPool.h"
#include "Kernels/Convolution/WindowPool.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Kernels/Convolution/WindowPoolCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Devices/Cpu/Vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

using namespace kernels;

void poolPlace(const WindowPoolProblem& problem, std::int64_t place) {
    const SlidingWindow window = problem.window;
    const SlidingWindow::Corner corner = window.cornerAt(static_cast<unsigned>(place));
    const Source x{problem.x, problem.type};
    const Destination y = Destination{problem.y, problem.type} + place * window.channels;
    forVectors(window.channels, [&](std::int64_t channel, int count) {
        Vector result = splat(problem.averages ? 0 : -std::numeric_limits<float>::infinity());
        for (int row = 0; row < window.down.size; ++row) {
            for (int column = 0; column < window.across.size; ++column) {
                const SlidingWindow::Tap tap = window.tapAt(row, column, 0);
                if (!window.reaches(corner, tap)) continue;
                const Vector values = x.load(corner.index + tap.index + channel, count);
                result = problem.averages ? result + values
                                          : hn::IfThenElse(hn::Or(values > result, hn::IsNaN(values)), values, result);
            }
        }
        y.store(result * splat(problem.scale()), channel, count);
    });
}

void poolWindows(ThreadPool& threads, const WindowPoolProblem& problem) {
    threads.forRows(problem.window.places(), problem.window.channels,
                    [&](std::int64_t place) { poolPlace(problem, place); });
}

constexpr hn::RebindToSigned<Floats> integers;
constexpr int bandChannels = 256;

void findWinners(const WindowPoolGradientProblem& problem, std::int64_t place) {
    const SlidingWindow window = problem.forward.window;
    const SlidingWindow::Corner corner = window.cornerAt(static_cast<unsigned>(place));
    const Source x{problem.forward.x, problem.forward.type};
    forVectors(window.channels, [&](std::int64_t channel, int count) {
        Vector largest = splat(0);
        auto winners = hn::Zero(integers);
        auto isFirst = hn::FirstN(floats, lanes);
        for (int row = 0; row < window.down.size; ++row) {
            for (int column = 0; column < window.across.size; ++column) {
                const SlidingWindow::Tap tap = window.tapAt(row, column, 0);
                if (!window.reaches(corner, tap)) continue;
                const Vector values = x.load(corner.index + tap.index + channel, count);
                const auto wins = hn::Or(isFirst, hn::Or(values > largest, hn::IsNaN(values)));
                largest = hn::IfThenElse(wins, values, largest);
                winners = hn::IfThenElse(hn::RebindMask(integers, wins),
                                         hn::Set(integers, row * window.across.size + column), winners);
                isFirst = hn::MaskFalse(floats);
            }
        }
        hn::StoreN(winners, integers, problem.winners + place * window.channels + channel, count);
    });
}

void gatherGradient(const WindowPoolGradientProblem& problem, std::int64_t pixel) {
    const WindowPoolProblem& forward = problem.forward;
    const int channels = forward.window.channels;
    const Source dy{problem.dy, forward.type};
    HWY_ALIGN float sums[bandChannels];
    for (int first = 0; first < channels; first += bandChannels) {
        const int width = std::min(bandChannels, channels - first);
        std::fill_n(sums, roundUp(width, lanes), 0.0F);
        problem.forWindowsOver(forward.window.pixelAt(static_cast<unsigned>(pixel)), [&](std::int64_t index, int tap) {
            forVectors(width, [&](std::int64_t i, int count) {
                Vector term = dy.load(index + first + i, count);
                if (!forward.averages) {
                    const auto winners = hn::LoadN(integers, problem.winners + index + first + i, count);
                    term = hn::IfThenElseZero(hn::RebindMask(floats, winners == hn::Set(integers, tap)), term);
                }
                storeVector(loadVector(sums + i) + term, sums + i);
            });
        });
        const Destination dx = Destination{problem.dx, forward.type} + (pixel * channels + first);
        forVectors(width, [&](std::int64_t i, int count) {
            dx.store(loadVector(sums + i) * splat(forward.scale()), i, count);
        });
    }
}

void differentiateWindows(ThreadPool& threads, const WindowPoolGradientProblem& problem) {
    const SlidingWindow& window = problem.forward.window;
    if (!problem.forward.averages)
        threads.forRows(window.places(), window.channels, [&](std::int64_t place) { findWinners(problem, place); });
    threads.forRows(window.pixels(), window.channels, [&](std::int64_t pixel) { gatherGradient(problem, pixel); });
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::kernels::launch(ThreadPool& threads, const WindowPoolProblem& problem) {
    KEEL_DISPATCH(poolWindows)(threads, problem);
}

void keel::kernels::launch(ThreadPool& threads, const WindowPoolGradientProblem& problem) {
    KEEL_DISPATCH(differentiateWindows)(threads, problem);
}
#endif
