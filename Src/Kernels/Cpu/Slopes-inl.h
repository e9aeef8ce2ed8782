// The derivatives of the activations, on vectors. Included once for each target.
#if defined(KEEL_SLOPES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KEEL_SLOPES_INL_H
#undef KEEL_SLOPES_INL_H
#else
#define KEEL_SLOPES_INL_H
#endif

#include "Kernels/Cpu/Math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {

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

}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
