#include <algorithm>
#include <cmath>

#include "Compute/ThreadPool.h"
#include "Kernels/Norm/NormGradient.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Kernels/Norm/NormGradientCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Kernels/Cpu/Math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

using namespace kernels;

void rowGradient(const NormGradientProblem& problem, std::int64_t start, Destination gainSums, Destination biasSums) {
    const std::int64_t width = problem.width;
    const Source x = Source{problem.x, problem.type} + start;
    const Source dy = Source{problem.dy, problem.type} + start;
    const Source gain{problem.gain, problem.type};
    const Source addend = Source{problem.addend, problem.type} + start;
    const Destination dx = Destination{problem.dx, problem.type} + start;

    const auto meanOf = [width](const auto& term) { return sumOver(width, term) / static_cast<float>(width); };
    const auto element = [&](std::int64_t i, int count) { return x.load(i, count); };
    const Vector mean = splat(problem.kind == NormKind::Layer ? meanOf(element) : 0);
    const auto centred = [&](std::int64_t i, int count) { return element(i, count) - mean; };
    const auto gradient = [&](std::int64_t i, int count) {
        return dy.load(i, count) * (gain.load(i, count) + splat(problem.gainOffset));
    };
    const float variance = meanOf([&](std::int64_t i, int count) { return centred(i, count) * centred(i, count); });
    const float product = meanOf([&](std::int64_t i, int count) { return gradient(i, count) * centred(i, count); });
    const NormRowGradient row{problem.kind, 1 / std::sqrt(variance + problem.epsilon),
                              problem.kind == NormKind::Layer ? meanOf(gradient) : 0, product};

    forVectors(width, [&](std::int64_t i, int count) {
        const Vector given = dy.load(i, count);
        const Vector values = centred(i, count);
        if (gainSums) gainSums.store(gainSums.load(i, count) + given * splat(row.scale) * values, i, count);
        if (biasSums) biasSums.store(biasSums.load(i, count) + given, i, count);
        if (!dx) return;
        const Vector own = splat(row.scale) * gradient(i, count) - splat(row.slope) * values - splat(row.shift);
        dx.store(addend ? addend.load(i, count) + own : own, i, count);
    });
}

void normGradient(ThreadPool& threads, const NormGradientProblem& problem) {
    const std::int64_t width = problem.width;
    const std::int64_t partRows = ceilDiv(problem.rows, problem.parts);
    threads.forRows(problem.parts, partRows * width, [&](std::int64_t part) {
        const auto zeroed = [&](float* parts) {
            if (parts != nullptr) std::fill_n(parts + part * width, width, 0.0F);
            return Destination{parts, DType::F32} + part * width;
        };
        const Destination gainSums = zeroed(problem.gainParts);
        const Destination biasSums = zeroed(problem.biasParts);
        for (std::int64_t row = part * partRows; row < std::min((part + 1) * partRows, problem.rows); ++row) {
            rowGradient(problem, row * width, gainSums, biasSums);
        }
    });
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::kernels::launch(ThreadPool& threads, const NormGradientProblem& problem) {
    KEEL_DISPATCH(normGradient)(threads, problem);
}
#endif
