#include <algorithm>
#include <cstdint>

#include "Compute/ThreadPool.h"
#include "Kernels/Pointwise/ActivationGradient.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Kernels/Pointwise/ActivationGradientCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Kernels/Cpu/Slopes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

using namespace kernels;

void activationGradient(ThreadPool& threads, const ActivationGradientProblem& problem) {
    constexpr std::int64_t strip = 2048;  // Without a gate, all of the elements are one row.
    const std::int64_t width = problem.width;
    const std::int64_t strips = ceilDiv(width, strip);
    threads.forRows(problem.rows * strips, std::min(width, strip), [&](std::int64_t task) {
        const std::int64_t row = task / strips;
        const std::int64_t column = task % strips * strip;
        const std::int64_t start = row * width * (problem.gated ? 2 : 1) + column;
        const Source x = Source{problem.x, problem.type} + start;
        const Source dy = Source{problem.dy, problem.type} + (row * width + column);
        const Destination dx = Destination{problem.dx, problem.type} + start;
        forVectors(std::min(strip, width - column), [&](std::int64_t i, int count) {
            const Vector values = x.load(i, count);
            Vector given = dy.load(i, count);
            if (problem.gated) {
                dx.store(given * activate(problem.activation, values), width + i, count);
                given *= x.load(width + i, count);
            }
            dx.store(given * slopeOf(problem.activation, values), i, count);
        });
    });
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::kernels::launch(ThreadPool& threads, const ActivationGradientProblem& problem) {
    KEEL_DISPATCH(activationGradient)(threads, problem);
}
#endif
