#include <cmath>

#include "Compute/ThreadPool.h"
#include "Kernels/Norm/Norm.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Kernels/Norm/NormCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Kernels/Cpu/Math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

using namespace kernels;

/// Returns the row to normalize, having first written it if it is a sum.
Source addResidual(const NormProblem& problem, std::int64_t start) {
    const Source x = Source{problem.x, problem.type} + start;
    const Source residual = Source{problem.residual, problem.type} + start;
    if (!residual) return x;
    const Destination sum = Destination{problem.sum, problem.type} + start;
    forVectors(problem.width,
               [&](std::int64_t i, int count) { sum.store(x.load(i, count) + residual.load(i, count), i, count); });
    return {sum.data, sum.type};
}

void norm(ThreadPool& threads, const NormProblem& problem) {
    const std::int64_t width = problem.width;
    const auto meanOf = [width](const auto& term) { return sumOver(width, term) / static_cast<float>(width); };

    threads.forRows(problem.rows, width, [&](std::int64_t row) {
        const Source x = addResidual(problem, row * width);
        const auto element = [&](std::int64_t i, int count) { return x.load(i, count); };
        const Vector mean = splat(problem.kind == NormKind::Layer ? meanOf(element) : 0);
        const float variance = meanOf([&](std::int64_t i, int count) {
            const Vector centred = element(i, count) - mean;
            return centred * centred;
        });
        const Vector scale = splat(1 / std::sqrt(variance + problem.epsilon));

        const Source gain{problem.gain, problem.type};
        const Source bias{problem.bias, problem.type};
        const Source addend = Source{problem.addend, problem.type} + row * width;
        const Destination y = Destination{problem.y, problem.type} + row * width;
        forVectors(width, [&](std::int64_t i, int count) {
            Vector values = (element(i, count) - mean) * scale * (gain.load(i, count) + splat(problem.gainOffset));
            if (bias) values += bias.load(i, count);
            if (addend) values += addend.load(i, count);
            y.store(values, i, count);
        });
    });
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::kernels::launch(ThreadPool& threads, const NormProblem& problem) {
    KEEL_DISPATCH(norm)(threads, problem);
}
#endif
