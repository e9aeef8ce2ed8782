#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numeric>
#include <stdexcept>
#include <utility>
#include <vector>

import Keel.Compute;
#include "Support/HiddenTargets.h"

import Keel.Cpu;

using namespace keel;
using namespace keel::test;

namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();

/// A 16-bit float's value, from the definition of the format.
float decode(DType type, std::uint16_t bits) {
    const int fractionBits = type == DType::BF16 ? 7 : 10;
    const int bias = type == DType::BF16 ? 127 : 15;
    const int exponent = (bits & 0x7fff) >> fractionBits;
    const float fraction = std::ldexp(static_cast<float>(bits % (1 << fractionBits)), -fractionBits);
    const float sign = bits >> 15 != 0 ? -1 : 1;
    if (exponent == 2 * bias + 1) return fraction == 0 ? sign * infinity : std::nanf("");
    return sign * (exponent == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, exponent - bias));
}

template <class To, class From>
std::vector<To> converted(const std::vector<From>& from, DType fromType, DType toType) {
    std::vector<To> to(from.size());
    detail::internalsOf(*std::make_unique<CpuExecutionContext>())
        .convert({from.data(), fromType, 1, std::ssize(from), to.data(), toType});
    return to;
}

}  // namespace

TEST_CASE("Every 16-bit float widens to its exact value", "[cpu]") {
    const HiddenTargets hidden{GENERATE(std::int64_t{0}, fromAvx512, fromAvx2)};
    const DType type = GENERATE(DType::BF16, DType::F16);
    std::vector<std::uint16_t> all(1 << 16);
    std::iota(all.begin(), all.end(), 0);

    const auto wide = converted<float>(all, type, DType::F32);
    int wrong = 0;
    for (const std::uint16_t bits : all) {
        const float expected = decode(type, bits);
        wrong += std::isnan(expected) ? !std::isnan(wide[bits]) : wide[bits] != expected;
    }
    CHECK(wrong == 0);
}

TEST_CASE("Narrowing rounds to nearest, with ties to even", "[cpu]") {
    const HiddenTargets hidden{GENERATE(std::int64_t{0}, fromAvx512, fromAvx2)};
    const DType type = GENERATE(DType::BF16, DType::F16);
    std::vector<float> values;
    std::vector<std::uint16_t> expected;
    const auto expect = [&](float value, int bits) {
        values.insert(values.end(), {value, -value});
        expected.insert(expected.end(), {static_cast<std::uint16_t>(bits), static_cast<std::uint16_t>(bits | 0x8000)});
    };
    std::uint16_t bits = 0;
    for (; decode(type, bits + 1) < infinity; ++bits) {
        const float tie = std::midpoint(decode(type, bits), decode(type, bits + 1));
        expect(std::nextafter(tie, 0.0F), bits);
        expect(tie, bits + bits % 2);
        expect(std::nextafter(tie, infinity), bits + 1);
    }
    expect(std::numeric_limits<float>::max(), bits + 1);
    expect(infinity, bits + 1);

    CHECK((converted<std::uint16_t>(values, DType::F32, type) == expected));
    CHECK(std::isnan(decode(type, converted<std::uint16_t>(std::vector{std::nanf("")}, DType::F32, type)[0])));
}

TEST_CASE("A conversion writes its strided places and no others", "[cpu]") {
    const auto [rows, columns] = GENERATE(std::pair{0, 5}, std::pair{5, 0}, std::pair{1, 1}, std::pair{131, 197});
    const auto [rowStride, columnStride] =
        GENERATE_COPY(std::pair{columns + 3, 1}, std::pair{1, rows + 2}, std::pair{2 * columns + 1, 2});
    const DType toType = GENERATE(DType::F32, DType::BF16, DType::F16);
    CAPTURE(rows, columns, rowStride, columnStride, toString(toType));

    // Small whole numbers are exact in every type.
    std::vector<float> from(rows * columns);
    std::vector<float> expected(rows * rowStride + columns * columnStride);
    for (int i = 0; i < rows * columns; ++i) {
        expected[i / columns * rowStride + i % columns * columnStride] = from[i] = static_cast<float>(1 + i % 251);
    }

    std::vector<std::uint16_t> to(expected.size() * 2);
    detail::internalsOf(*std::make_unique<CpuExecutionContext>(DeviceId::cpu(), 3))
        .convert({from.data(), DType::F32, rows, columns, to.data(), toType, rowStride, columnStride});

    std::vector<float> found(expected.size());
    for (std::size_t i = 0; i < found.size(); ++i) {
        if (toType == DType::F32) {
            std::memcpy(&found[i], &to[2 * i], sizeof(float));
        } else {
            found[i] = decode(toType, to[i]);
        }
    }
    CHECK((found == expected));
}

TEST_CASE("A conversion refuses an integer type", "[cpu]") {
    CHECK_THROWS_AS(converted<float>(std::vector{1}, DType::I32, DType::F32), std::invalid_argument);
}
