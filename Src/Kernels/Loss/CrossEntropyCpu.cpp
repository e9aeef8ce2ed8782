#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

#include "Compute/ThreadPool.h"
#include "Kernels/Loss/CrossEntropy.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Kernels/Loss/CrossEntropyCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Kernels/Cpu/Math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

using namespace kernels;

/// Returns the row's loss, and writes its gradient if there is a place for it.
float scoreRow(const CrossEntropyProblem& problem, Source logits, std::int32_t target, Destination gradient) {
    constexpr float nan = std::numeric_limits<float>::quiet_NaN();
    const Source bias{problem.bias, problem.type};
    const Vector cap = splat(problem.softCap);
    const auto load = [&](std::int64_t i, int count) {
        const Vector plain = bias ? logits.load(i, count) + bias.load(i, count) : logits.load(i, count);
        return problem.softCap != 0 ? cap * activate(Activation::Tanh, plain / cap) : plain;
    };
    const auto throughCap = [&](Vector gradients, Vector capped) {
        return problem.softCap != 0 ? gradients * hn::NegMulAdd(capped / cap, capped / cap, splat(1)) : gradients;
    };

    Vector ofLane = splat(std::numeric_limits<float>::lowest());
    forVectors(problem.width,
               [&](std::int64_t i, int count) { ofLane = hn::Max(ofLane, firstOr(load(i, count), count, -infinity)); });
    const float largest = hn::ReduceMax(floats, ofLane);
    const float total =
        sumOver(problem.width, [&](std::int64_t i, int count) { return exp(load(i, count) - splat(largest)); });

    const bool isInRow = target < problem.width;
    const float wanted = isInRow ? hn::GetLane(load(target, 1)) : nan;
    const float scale = isInRow ? 1 / *problem.divisor : nan;
    if (gradient) {
        // Smaller gradients would make subnormal products, which are slow.
        const Vector least = splat(0x1p-64F * total);
        forVectors(problem.width, [&](std::int64_t i, int count) {
            const Vector loaded = load(i, count);
            const Vector weights = exp(loaded - splat(largest));
            gradient.store(throughCap(hn::IfThenZeroElse(weights < least, weights) * splat(scale / total), loaded), i,
                           count);
        });
        const Vector ofTarget = splat((std::exp(wanted - largest) / total - 1) * scale);
        if (isInRow) gradient.store(throughCap(ofTarget, splat(wanted)), target, 1);
    }
    return (largest - wanted + std::log(total)) * scale;
}

void crossEntropy(ThreadPool& threads, const CrossEntropyProblem& problem) {
    threads.forRows(problem.rows, problem.width, [&](std::int64_t row) {
        const Source logits = Source{problem.logits, problem.type} + row * problem.pitch;
        const Destination gradient = Destination{problem.gradient, problem.gradientType} + row * problem.pitch;
        const bool counts = problem.targets[row] >= 0 && *problem.divisor != 0;
        problem.losses[row] = counts ? scoreRow(problem, logits, problem.targets[row], gradient) : 0;
        const std::int64_t written = counts ? problem.width : 0;
        if (gradient) std::memset((gradient + written).data, 0, (problem.pitch - written) * gradient.elementBytes());
    });
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::kernels::launch(ThreadPool& threads, const CrossEntropyProblem& problem) {
    KEEL_DISPATCH(crossEntropy)(threads, problem);
}
#endif
