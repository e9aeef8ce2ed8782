#include <algorithm>
#include <cstdint>

#include "Compute/ThreadPool.h"
#include "Kernels/Pointwise/ActivationGradient.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Kernels/Pointwise/ActivationGradientCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Kernels/Cpu/Math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

using namespace kernels;

/// Of x * sigmoid(u), where u has this slope in x.
HWY_INLINE Vector slopeWithSigmoid(Vector x, Vector u, Vector slope) {
    const Vector sigmoid = splat(1) / (splat(1) + exp(hn::Neg(u)));
    return hn::MulAdd(x * sigmoid * (splat(1) - sigmoid), slope, sigmoid);
}

HWY_INLINE Vector slopeOf(Activation activation, Vector x) {
    switch (activation) {
        case Activation::None: break;
        case Activation::Relu: return hn::IfThenZeroElse(x <= splat(0), splat(1));
        case Activation::Gelu: return hn::MulAdd(x * splat(0.39894228F), exp(splat(-0.5F) * x * x), normalCdf(x));
        case Activation::GeluTanh: {
            constexpr float linear = 1.59576912F;  // 2 * sqrt(2 / pi)
            constexpr float cubic = 0.044715F * linear;
            return slopeWithSigmoid(x, x * hn::MulAdd(x * x, splat(cubic), splat(linear)),
                                    hn::MulAdd(x * x, splat(3 * cubic), splat(linear)));
        }
        case Activation::Silu: return slopeWithSigmoid(x, x, splat(1));
        case Activation::Tanh: {
            const Vector value = activate(Activation::Tanh, x);
            return hn::NegMulAdd(value, value, splat(1));
        }
    }
    return splat(1);
}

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
