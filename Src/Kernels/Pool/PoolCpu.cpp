#include "Compute/ThreadPool.h"
#include "Kernels/Pool/Pool.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Kernels/Pool/PoolCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Kernels/Cpu/Math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

using namespace kernels;

void poolSequence(const PoolProblem& problem, const PoolRule& rule, Destination y) {
    const Source x{problem.x, problem.type};
    forVectors(problem.width, [&](std::int64_t i, int count) {
        Vector result = splat(rule.identity());
        for (std::int64_t row = rule.begin; row < rule.end; ++row) {
            const Vector values = x.load(row * problem.width + i, count);
            result = rule.takesLargest ? hn::IfThenElse(hn::Or(result > values, hn::IsNaN(result)), result, values)
                                       : hn::MulAdd(values, splat(rule.weightOf(row)), result);
        }
        y.store(result * splat(rule.scale), i, count);
    });
}

void pool(ThreadPool& threads, const PoolProblem& problem) {
    const std::int64_t outputs = problem.poolingCount * problem.width;
    threads.forEach(problem.sequences, [&](std::int64_t sequence, int) {
        const Destination y = Destination{problem.y, problem.outputType} + sequence * outputs;
        for (int pooling = 0; pooling < problem.poolingCount; ++pooling) {
            poolSequence(problem,
                         {problem.poolings[pooling], problem.offsetOf(sequence), problem.firstOf(sequence),
                          problem.offsetOf(sequence + 1)},
                         y + pooling * problem.width);
        }
        if (!problem.unitLength) return;
        const Vector scale = splat(unitScale(
            sumOver(outputs, [&](std::int64_t i, int count) { return y.load(i, count) * y.load(i, count); })));
        forVectors(outputs, [&](std::int64_t i, int count) { y.store(y.load(i, count) * scale, i, count); });
    });
}

using Rows = hn::RebindToSigned<Floats>;

/// For each of these columns, the first row that has its largest element.
hn::Vec<Rows> winnersOf(Source x, std::int64_t width, std::int32_t first, std::int32_t last, int count) {
    Vector largest = splat(-infinity);
    auto winners = hn::Set(Rows{}, first);
    for (std::int32_t row = first; row < last; ++row) {
        const Vector values = x.load(row * width, count);
        const auto stays = hn::Or(values <= largest, hn::IsNaN(largest));
        largest = hn::IfThenElse(stays, largest, values);
        winners = hn::IfThenElse(hn::RebindMask(Rows{}, stays), winners, hn::Set(Rows{}, row));
    }
    return winners;
}

void poolGradient(ThreadPool& threads, const PoolGradientProblem& gradient) {
    const PoolProblem& problem = gradient.forward;
    const std::int64_t width = problem.width;
    threads.forEach(problem.sequences, [&](std::int64_t sequence, int) {
        const std::int32_t first = problem.firstOf(sequence);
        const std::int32_t last = problem.offsetOf(sequence + 1);
        PoolRule rules[maxPoolings];
        for (int pooling = 0; pooling < problem.poolingCount; ++pooling) {
            rules[pooling] = {problem.poolings[pooling], problem.offsetOf(sequence), first, last};
        }
        const Source x{problem.x, problem.type};
        const Source dy = Source{gradient.dy, problem.outputType} + sequence * problem.poolingCount * width;
        forVectors(width, [&](std::int64_t i, int count) {
            const auto winners = x ? winnersOf(x + i, width, first, last, count) : hn::Zero(Rows{});
            for (std::int32_t row = first; row < last; ++row) {
                const Vector wins =
                    hn::IfThenElseZero(hn::RebindMask(floats, winners == hn::Set(Rows{}, row)), splat(1));
                Vector sum = splat(0);
                for (int pooling = 0; pooling < problem.poolingCount; ++pooling) {
                    const PoolRule& rule = rules[pooling];
                    sum += dy.load(pooling * width + i, count) * (rule.takesLargest ? wins : splat(rule.slopeOf(row)));
                }
                Destination{gradient.dx, problem.type}.store(sum, row * width + i, count);
            }
        });
    });
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::kernels::launch(ThreadPool& threads, const PoolProblem& problem) {
    KEEL_DISPATCH(pool)(threads, problem);
}

void keel::kernels::launch(ThreadPool& threads, const PoolGradientProblem& problem) {
    KEEL_DISPATCH(poolGradient)(threads, problem);
}
#endif
