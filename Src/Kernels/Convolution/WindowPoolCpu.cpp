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

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::kernels::launch(ThreadPool& threads, const WindowPoolProblem& problem) {
    KEEL_DISPATCH(poolWindows)(threads, problem);
}
#endif
