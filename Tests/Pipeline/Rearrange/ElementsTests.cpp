#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "Pipeline/Kernels/Batch/Elements.h"
#include "Support/Checks.h"

using namespace keel::kernels;

namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();

/// The value of a positive 16-bit code, from the format's definition. Infinity reads as the next power of two.
double valueOfCode(int code, int fractionBits) {
    const int bias = (1 << (14 - fractionBits)) - 1;
    const int exponent = code >> fractionBits;
    const int fraction = code & ((1 << fractionBits) - 1);
    return exponent == 0 ? std::ldexp(fraction, 1 - bias - fractionBits)
                         : std::ldexp(fraction + (1 << fractionBits), exponent - bias - fractionBits);
}

/// Tries every finite value, every tie between two, and the floats on either side of each tie.
template <class T>
int mistakesOfFormat(int fractionBits, bool tiesGoAway) {
    const int infinite = 0x7fff >> fractionBits << fractionBits;
    int mistakes = 0;
    const auto expect = [&](float value, int code) {
        mistakes += convertElement<T>(value).bits != code || convertElement<T>(-value).bits != (code | 0x8000);
    };
    for (int code = 0; code < infinite; ++code) {
        const auto value = static_cast<float>(valueOfCode(code, fractionBits));
        const auto tie = static_cast<float>((value + valueOfCode(code + 1, fractionBits)) / 2);
        for (const int sign : {0, 1}) {
            const float widened = T{static_cast<std::uint16_t>(code | sign << 15)}.widened();
            mistakes +=
                std::bit_cast<std::uint32_t>(widened) != std::bit_cast<std::uint32_t>(sign != 0 ? -value : value);
        }
        expect(value, code);
        expect(std::nextafter(tie, 0.F), code);
        expect(tie, tiesGoAway ? code + 1 : code + code % 2);
        expect(std::nextafter(tie, infinity), code + 1);
    }
    expect(std::numeric_limits<float>::max(), infinite);
    expect(infinity, infinite);
    mistakes += T{static_cast<std::uint16_t>(infinite)}.widened() != infinity;
    for (int code = infinite + 1; code < 0x8000; ++code) {
        mistakes += !std::isnan(convertElement<T>(T{static_cast<std::uint16_t>(code)}.widened()).widened());
    }
    return mistakes;
}

template <class To, class Real>
int mistakesOfRounding() {
    using Limits = std::numeric_limits<To>;
    int mistakes = convertElement<To>(std::numeric_limits<Real>::quiet_NaN()) != 0;
    const auto expect = [&](Real value) {
        const long double whole = std::roundl(value);
        const To expected = whole <= Limits::min()   ? Limits::min()
                            : whole >= Limits::max() ? Limits::max()
                                                     : static_cast<To>(whole);
        mistakes += convertElement<To>(value) != expected;
    };
    const auto expectAround = [&](Real value) {
        for (const Real near : {std::nextafter(value, Real{0}), value, std::nextafter(value, Real{infinity})}) {
            expect(near);
            expect(-near);
        }
    };
    for (int halves = 0; halves < (sizeof(To) == 2 ? 132'000 : 600); ++halves)
        expectAround(static_cast<Real>(halves) / 2);
    for (int power = 0; power <= 128; ++power) {
        for (const Real step : {-0.5F, 0.F, 0.5F}) expectAround(std::ldexp(Real{1}, power) + step);
    }
    return mistakes;
}

}  // namespace

TEST_CASE("Every fp16 and bf16 value and tie converts by its format's rule", "[pipeline][elements]") {
    CHECK(mistakesOfFormat<Half>(10, true) == 0);
    CHECK(mistakesOfFormat<BrainHalf>(7, false) == 0);
}

TEMPLATE_TEST_CASE("Reals round halves away from zero and saturate, and NaN is zero", "[pipeline][elements]",
                   std::uint8_t, std::int8_t, std::uint16_t, std::int16_t, std::uint32_t, std::int32_t, std::uint64_t,
                   std::int64_t) {
    CHECK(mistakesOfRounding<TestType, float>() == 0);
    CHECK(mistakesOfRounding<TestType, double>() == 0);
}
