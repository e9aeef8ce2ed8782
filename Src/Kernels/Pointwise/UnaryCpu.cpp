#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>

#include "Compute/ThreadPool.h"
#include "Kernels/Pointwise/Unary.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "Kernels/Pointwise/UnaryCpu.cpp"
#include "Devices/Cpu/Targets.h"
#include "Kernels/Cpu/Math-inl.h"
#include "Kernels/Pointwise/Stretch-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keel::cpu::HWY_NAMESPACE {
namespace {

using namespace kernels;

HWY_INLINE Vector sign(Vector x) {
    return hn::IfThenElse(x > splat(0), splat(1), hn::IfThenElse(x < splat(0), splat(-1), x));
}

/// Highway's takes only positive, finite numbers.
HWY_INLINE Vector log(Vector x) {
    const Vector notPositive =
        hn::IfThenElse(x == splat(0), splat(-infinity), splat(std::numeric_limits<float>::quiet_NaN()));
    return hn::IfThenElse(x > splat(0), hn::IfThenElse(hn::IsInf(x), x, hn::Log(floats, x)), notPositive);
}

/// Highway reduces only angles of moderate size, so a vector with any other goes lane by lane.
template <bool isSine>
HWY_INLINE Vector sineOrCosine(Vector x) {
    constexpr float largestAngle = 39000;
    if (HWY_LIKELY(hn::AllTrue(floats, hn::Abs(x) <= splat(largestAngle)))) {
        return isSine ? hn::Sin(floats, x) : hn::Cos(floats, x);
    }
    float angles[lanes];
    storeVector(x, angles);
    for (float& angle : angles) angle = isSine ? std::sin(angle) : std::cos(angle);
    return loadVector(angles);
}

/// Near zero the distribution's tail would cancel, so the Taylor series takes over.
HWY_INLINE Vector erf(Vector x) {
    Vector series = splat(1.0F / 9360);
    for (const float coefficient : {-1.0F / 1320, 1.0F / 216, -1.0F / 42, 1.0F / 10, -1.0F / 3, 1.0F}) {
        series = hn::MulAdd(series, x * x, splat(coefficient));
    }
    const Vector tail = normalCdf(hn::Abs(x) * splat(-std::numbers::sqrt2_v<float>));
    return hn::IfThenElse(hn::Abs(x) < splat(0.5F), series * x * splat(2 * std::numbers::inv_sqrtpi_v<float>),
                          hn::CopySign(hn::NegMulAdd(splat(2), tail, splat(1)), x));
}

void apply(Unary function, float scale, const float* from, int count, float* to) {
    const float inverse = 1 / scale;
    const auto each = [=](auto of) {
        for (int i = 0; i < count; i += lanes)
            storeVector(splat(scale) * of(loadVector(from + i) * splat(inverse)), to + i);
    };
    switch (function) {
        case Unary::Negate: return each([](Vector x) { return hn::Neg(x); });
        case Unary::Abs: return each([](Vector x) { return hn::Abs(x); });
        case Unary::Sign: return each([](Vector x) { return sign(x); });
        case Unary::Floor: return each([](Vector x) { return hn::Floor(x); });
        case Unary::Round: return each([](Vector x) { return hn::Round(x); });
        case Unary::Sqrt: return each([](Vector x) { return hn::Sqrt(x); });
        case Unary::Rsqrt: return each([](Vector x) { return splat(1) / hn::Sqrt(x); });
        case Unary::Exp: return each([](Vector x) { return exp(x); });
        case Unary::Log: return each([](Vector x) { return log(x); });
        case Unary::Sin: return each([](Vector x) { return sineOrCosine<true>(x); });
        case Unary::Cos: return each([](Vector x) { return sineOrCosine<false>(x); });
        case Unary::Erf: return each([](Vector x) { return erf(x); });
        case Unary::Sigmoid: return each([](Vector x) { return splat(1) / (splat(1) + exp(hn::Neg(x))); });
        case Unary::Tanh: return each([](Vector x) { return activate(Activation::Tanh, x); });
        case Unary::Relu: return each([](Vector x) { return activate(Activation::Relu, x); });
        case Unary::Gelu: return each([](Vector x) { return activate(Activation::Gelu, x); });
        case Unary::GeluTanh: return each([](Vector x) { return activate(Activation::GeluTanh, x); });
        case Unary::Silu: return each([](Vector x) { return activate(Activation::Silu, x); });
    }
}

template <class T>
void widenIntegers(const T* from, int count, float* to) {
    for (int i = 0; i < count; ++i) to[i] = static_cast<float>(from[i]);
}

void read(const UnaryProblem& problem, std::int64_t first, int count, float* to) {
    switch (problem.type) {
        case DType::I32: return widenIntegers(static_cast<const std::int32_t*>(problem.x) + first, count, to);
        case DType::U8: return widenIntegers(static_cast<const std::uint8_t*>(problem.x) + first, count, to);
        default: return widenStretch(Source{problem.x, problem.type} + first, count, to);
    }
}

template <class T>
void truncateAll(const float* from, int count, T* to) {
    for (int i = 0; i < count; ++i) to[i] = truncatedTo<T>(from[i]);
}

void write(const UnaryProblem& problem, std::int64_t first, int count, const float* from) {
    switch (problem.outputType) {
        case DType::I32: return truncateAll(from, count, static_cast<std::int32_t*>(problem.y) + first);
        case DType::U8: return truncateAll(from, count, static_cast<std::uint8_t*>(problem.y) + first);
        default: return roundStretch(from, count, Destination{problem.y, problem.outputType} + first);
    }
}

void unary(ThreadPool& threads, const UnaryProblem& problem) {
    forStretches(threads, problem.elements, [&](std::int64_t first, int count) {
        HWY_ALIGN float staged[stretch];
        float* const y = needsNoStaging(problem.outputType, count) ? static_cast<float*>(problem.y) + first : staged;
        const float* x = y;
        if (needsNoStaging(problem.type, count) && (problem.function || y == staged)) {
            x = static_cast<const float*>(problem.x) + first;
        } else {
            read(problem, first, count, y);
        }
        if (problem.function) apply(*problem.function, problem.scale, x, count, y);
        if (y == staged) write(problem, first, count, problem.function ? y : x);
    });
}

}  // namespace
}  // namespace keel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void keel::kernels::launch(ThreadPool& threads, const UnaryProblem& problem) {
    KEEL_DISPATCH(unary)(threads, problem);
}
#endif
