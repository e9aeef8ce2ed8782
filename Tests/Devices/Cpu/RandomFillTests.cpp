#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <stdexcept>
#include <vector>

import Keel.Compute;
import Keel.Cpu;

using namespace keel;

namespace {

constexpr std::int64_t count = 100'003;
/// The true distribution passes this distance once in a million samples of that size.
constexpr double mostDistance = 0.0086;

std::vector<float> normals(IExecutionContext& context) {
    std::vector<float> values(count);
    context.fillNormal({values.data(), DType::F32, {count}}, 3, 2);
    return values;
}

/// The Kolmogorov-Smirnov distance of a sample from a cumulative distribution.
template <class Distribution>
double distanceFrom(std::vector<float> sample, const Distribution& below) {
    std::ranges::sort(sample);
    double distance = 0;
    for (std::int64_t i = 0; i < count; ++i)
        distance = std::max(distance, std::abs(below(sample[i]) - (i + 0.5) / count));
    return distance;
}

}  // namespace

TEST_CASE("A uniform fill on the CPU is uniform between its bounds", "[cpu]") {
    CpuExecutionContext context;
    std::vector<float> values(count);
    context.fillUniform({values.data(), DType::F32, {count}}, -1, 3);
    CHECK(std::ranges::all_of(values, [](float x) { return x >= -1 && x <= 3; }));
    CHECK(distanceFrom(values, [](double x) { return (x + 1) / 4; }) < mostDistance);
}

TEST_CASE("A normal fill on the CPU has its mean, deviation and shape", "[cpu]") {
    CpuExecutionContext context;
    const std::vector<float> values = normals(context);
    CHECK(std::ranges::all_of(values, [](float x) { return std::isfinite(x); }));
    CHECK(distanceFrom(values, [](double x) { return std::erfc((3 - x) / 2 / std::numbers::sqrt2) / 2; }) <
          mostDistance);
}

TEST_CASE("CPU fills follow the seed and not the thread count", "[cpu]") {
    CpuExecutionContext one{DeviceId::cpu(), 1};
    CpuExecutionContext many{DeviceId::cpu(), 5};
    one.seed(7);
    many.seed(7);
    const std::vector<float> first = normals(one);
    const std::vector<float> second = normals(one);
    CHECK((first != second));
    CHECK((normals(many) == first));
    CHECK((normals(many) == second));

    one.seed(7);
    CHECK((normals(one) == first));
    one.seed(8);
    CHECK((normals(one) != first));
}

TEST_CASE("A CPU context reads the default seed at its first fill", "[cpu]") {
    CpuExecutionContext unseeded;
    const std::uint64_t original = RandomGenerator::getSeed();
    RandomGenerator::setSeed(99);
    const std::vector<float> first = normals(unseeded);
    RandomGenerator::setSeed(original);

    CpuExecutionContext seeded;
    seeded.seed(99);
    CHECK((normals(seeded) == first));
    CHECK((normals(seeded) == normals(unseeded)));
}

TEST_CASE("A 16-bit CPU fill is the fp32 fill rounded, and stops at the tensor's end", "[cpu]") {
    const DType type = GENERATE(DType::BF16, DType::F16);
    CpuExecutionContext context;
    std::vector<std::uint16_t> expected(count + 32, 0xabcd);
    std::vector<std::uint16_t> found = expected;
    context.seed(1);
    detail::internalsOf(context).convert({normals(context).data(), DType::F32, 1, count, expected.data(), type});
    context.seed(1);
    context.fillNormal({found.data(), type, {count}}, 3, 2);
    CHECK((found == expected));
}

TEST_CASE("A CPU fill refuses an integer tensor", "[cpu]") {
    std::int32_t value = 0;
    CHECK_THROWS_AS(CpuExecutionContext{}.fillUniform({&value, DType::I32, {1}}, 0, 1), std::invalid_argument);
}
