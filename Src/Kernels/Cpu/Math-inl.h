// Activations and reductions on vectors. Included once for each target.
#if defined(KEEL_MATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KEEL_MATH_INL_H
#undef KEEL_MATH_INL_H
#else
#define KEEL_MATH_INL_H
#endif

#include <algorithm>
#include <cstdint>
#include <limits>

#include "Compute/LayerOptions.h"
#include "Devices/Cpu/Vectors-inl.h"

#include <hwy/contrib/math/math-inl.h>

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {

inline constexpr float infinity = std::numeric_limits<float>::infinity();

HWY_INLINE Vector firstOr(Vector values, int count, float otherwise) {
    return hn::IfThenElse(hn::FirstN(floats, count), values, splat(otherwise));
}

/// Takes any argument and keeps NaN. What would be subnormal is zero, because subnormals are slow to compute with.
HWY_INLINE Vector exp(Vector x) {
    constexpr float lowest = -87;
    constexpr float overflowing = 89;
    const Vector power = hn::Exp(floats, hn::Clamp(x, splat(lowest), splat(overflowing)));
    return hn::IfThenElse(hn::IsNaN(x), x, hn::IfThenZeroElse(x < splat(lowest), power));
}

/// The probability that a standard normal variable is below x, with a small relative error in the lower tail too.
HWY_INLINE Vector normalCdf(Vector x) {
    // The tail is exp(-x^2 / 2) * t * P(t). P is a least-squares fit, within 1.7e-7 wherever the tail is not zero.
    const Vector t = splat(1) / hn::MulAdd(hn::Abs(x), splat(0.3F), splat(1));
    Vector fit = splat(0.0364370234F);
    for (const float coefficient :
         {-0.16026485F, 0.211425915F, -0.0581610836F, 0.130828381F, 0.099257201F, 0.12085437F, 0.119623043F}) {
        fit = hn::MulAdd(fit, t, splat(coefficient));
    }
    const Vector tail = exp(splat(-0.5F) * x * x) * t * fit;
    return hn::IfThenElse(x < splat(0), tail, splat(1) - tail);
}

HWY_INLINE Vector activate(Activation activation, Vector x) {
    switch (activation) {
        case Activation::None: break;
        case Activation::Relu: return hn::IfThenZeroElse(x < splat(0), x);
        case Activation::Gelu: return x * normalCdf(x);
        case Activation::GeluTanh: {
            // (1 + tanh(u)) / 2 is the sigmoid of 2u, which does not cancel for negative u.
            constexpr float slope = -1.59576912F;  // -2 * sqrt(2 / pi)
            return x / (splat(1) + exp(x * hn::MulAdd(x * x, splat(slope * 0.044715F), splat(slope))));
        }
        case Activation::Silu: return x / (splat(1) + exp(hn::Neg(x)));
        case Activation::Tanh: return hn::IfThenElse(hn::IsNaN(x), x, hn::Tanh(floats, x));
    }
    return x;
}

/// The sum of term(index, count) over a row. It is taken in blocks, so that a wide row loses no precision.
template <class Term>
HWY_INLINE float sumOver(std::int64_t width, const Term& term) {
    constexpr std::int64_t blockWidth = 32 * std::int64_t{lanes};
    double total = 0;
    for (std::int64_t start = 0; start < width; start += blockWidth) {
        Vector sum = splat(0);
        forVectors(std::min(blockWidth, width - start),
                   [&](std::int64_t i, int count) { sum += firstOr(term(start + i, count), count, 0); });
        total += hn::ReduceSum(floats, sum);
    }
    return static_cast<float>(total);
}

/// The largest element, where NaN counts as plus infinity.
HWY_INLINE float largestOf(Source row, std::int64_t width) {
    Vector largest = splat(-infinity);
    forVectors(width, [&](std::int64_t i, int count) {
        const Vector values = firstOr(row.load(i, count), count, -infinity);
        largest = hn::Max(largest, hn::IfThenElse(hn::IsNaN(values), splat(infinity), values));
    });
    return hn::ReduceMax(floats, largest);
}

}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
