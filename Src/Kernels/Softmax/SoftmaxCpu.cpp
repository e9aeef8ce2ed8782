#include <cmath>

#include "Compute/ThreadPool.h"
#include "Kernels/Softmax/Softmax.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Kernels/Softmax/SoftmaxCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Kernels/Cpu/Math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

using namespace kernels;

/// softmax(x) = exp(x - shift) / total. The total of a row masked whole is zero.
struct Normalizer {
    float shift;
    float total;
};

Normalizer normalizerOf(Source row, std::int64_t width) {
    const float largest = largestOf(row, width);
    const float shift = largest == -infinity ? 0 : largest;
    return {shift, sumOver(width, [&](std::int64_t i, int count) { return exp(row.load(i, count) - splat(shift)); })};
}

void softmax(ThreadPool& threads, const SoftmaxProblem& problem) {
    const std::int64_t width = problem.width;
    threads.forRows(problem.rows, width, [&](std::int64_t row) {
        const Source x = Source{problem.x, problem.type} + row * width;
        const Destination y = Destination{problem.y, problem.type} + row * width;
        const Normalizer normalizer = normalizerOf(x, width);
        const Vector scale = splat(normalizer.total == 0 ? 0 : 1 / normalizer.total);
        forVectors(width, [&](std::int64_t i, int count) {
            y.store(exp(x.load(i, count) - splat(normalizer.shift)) * scale, i, count);
        });
    });
}

float logProbabilityOf(Source logits, std::int64_t width, std::int32_t id) {
    if (id < 0 || id >= width) return 0;
    const auto [shift, total] = normalizerOf(logits, width);
    return total == 0 ? -infinity : logits[id] - shift - std::log(total);
}

void logProbability(ThreadPool& threads, const LogProbabilityProblem& problem) {
    threads.forRows(problem.rows, problem.width, [&](std::int64_t row) {
        const Source logits = Source{problem.logits, problem.type} + row * problem.width;
        problem.y[row] = logProbabilityOf(logits, problem.width, problem.ids[row]);
    });
}

void softmaxGradient(ThreadPool& threads, const SoftmaxGradientProblem& problem) {
    const std::int64_t width = problem.width;
    threads.forRows(problem.rows, width, [&](std::int64_t row) {
        const Source y = Source{problem.y, problem.type} + row * width;
        const Source dy = Source{problem.dy, problem.type} + row * width;
        const Destination dx = Destination{problem.dx, problem.type} + row * width;
        const Vector mean =
            splat(sumOver(width, [&](std::int64_t i, int count) { return y.load(i, count) * dy.load(i, count); }));
        forVectors(width, [&](std::int64_t i, int count) {
            dx.store(y.load(i, count) * (dy.load(i, count) - mean), i, count);
        });
    });
}

void logProbabilityGradient(ThreadPool& threads, const LogProbabilityGradientProblem& problem) {
    const std::int64_t width = problem.width;
    threads.forRows(problem.rows, width, [&](std::int64_t row) {
        const Source x = Source{problem.logits, problem.type} + row * width;
        const Destination dx = Destination{problem.dx, problem.type} + row * width;
        const std::int32_t id = problem.ids[row];
        if (id < 0 || id >= width) {
            return forVectors(width, [&](std::int64_t i, int count) { dx.store(splat(0), i, count); });
        }
        const Normalizer normalizer = normalizerOf(x, width);
        const Vector scale = splat(normalizer.total == 0 ? 0 : 1 / normalizer.total);
        const auto store = [&](float oneHot, std::int64_t i, int count) {
            const Vector weights = exp(x.load(i, count) - splat(normalizer.shift)) * scale;
            dx.store(splat(problem.dy[row]) * (splat(oneHot) - weights), i, count);
        };
        forVectors(width, [&](std::int64_t i, int count) { store(0, i, count); });
        store(1, id, 1);
    });
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::kernels::launch(ThreadPool& threads, const SoftmaxProblem& problem) {
    KEEL_DISPATCH(softmax)(threads, problem);
}

void keel::kernels::launch(ThreadPool& threads, const LogProbabilityProblem& problem) {
    KEEL_DISPATCH(logProbability)(threads, problem);
}

void keel::kernels::launch(ThreadPool& threads, const SoftmaxGradientProblem& problem) {
    KEEL_DISPATCH(softmaxGradient)(threads, problem);
}

void keel::kernels::launch(ThreadPool& threads, const LogProbabilityGradientProblem& problem) {
    KEEL_DISPATCH(logProbabilityGradient)(threads, problem);
}
#endif
