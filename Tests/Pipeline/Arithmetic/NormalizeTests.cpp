#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <map>
#include <random>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "Pipeline/Arithmetic/Indices.h"
#include "Support/Checks.h"

import Keel.Test.Batches;

using namespace keel;
using namespace keel::test;

namespace {

using Values = std::vector<double>;

HostBatch normalize(DeviceId device, const HostBatch& input, OperatorArguments arguments = {},
                    const std::map<std::string, HostBatch>& perSample = {}) {
    return runOperator(device, "Normalize", {input}, std::move(arguments), perSample).front();
}

HostBatch noise(DType type, const TensorListShape& shape, double least = 0, int choices = 256) {
    std::minstd_rand random;
    Values values(shape.elements());
    for (double& value : values) value = least + static_cast<double>(random() % choices);
    return HostBatch::of(type, shape, values);
}

/// The group of each element of the batch.
std::vector<std::int64_t> groupsOf(const TensorListShape& shape, const std::vector<int>& axes, bool spansBatch) {
    std::vector<std::int64_t> groups;
    std::int64_t first = 0;
    for (const TensorShape& sample : shape) {
        std::vector extents(sample.extents().begin(), sample.extents().end());
        for (const int axis : axes) extents[(axis + sample.rank()) % sample.rank()] = 1;
        const TensorShape reduced{extents};
        for (std::int64_t i = 0, count = sample.elements(); i < count; ++i) {
            groups.push_back(first + broadcastIndex(reduced, sample, i));
        }
        if (!spansBatch) first += reduced.elements();
    }
    return groups;
}

void checkAgainstTwoPasses(DeviceId device, const HostBatch& input, const std::vector<int>& axes,
                           bool spansBatch = false) {
    CAPTURE(toString(input.type), axes, spansBatch);
    const Values values = input.values();
    const std::vector<std::int64_t> groups = groupsOf(input.shape, axes, spansBatch);
    Values counts(std::ranges::max(groups) + 1);
    Values sums = counts;
    Values squares = counts;
    for (std::size_t i = 0; i < values.size(); ++i) {
        ++counts[groups[i]];
        sums[groups[i]] += values[i];
    }
    const auto centred = [&](std::size_t i) { return values[i] - sums[groups[i]] / counts[groups[i]]; };
    for (std::size_t i = 0; i < values.size(); ++i) squares[groups[i]] += centred(i) * centred(i);

    const Values found = normalize(device, input, {{"axes", axes}, {"batch", spansBatch}}).values();
    REQUIRE(found.size() == values.size());
    std::size_t wrong = 0;
    for (std::size_t i = 0; i < values.size(); ++i) {
        const double variance = squares[groups[i]] / counts[groups[i]];
        wrong += !(std::abs(found[i] - (variance == 0 ? 0 : centred(i) / std::sqrt(variance))) < 2e-5);
    }
    CHECK(wrong == 0);
}

}  // namespace

TEMPLATE_TEST_CASE("Normalize reduces any axes of a ragged batch", "[pipeline][arithmetic]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const TensorListShape shape{{2, 31, 47, 3}, {3, 0, 2, 2}, {1, 1, 1, 1}, {5, 2, 3, 301}, {150, 3, 1, 7}};
    const HostBatch input = noise(GENERATE(DType::U8, DType::F32), shape);
    for (unsigned set = 1; set < 16; ++set) {
        std::vector<int> axes;
        for (int axis = 0; axis < 4; ++axis) {
            if ((set >> axis & 1) != 0) axes.push_back(axis);
        }
        checkAgainstTwoPasses(TestType::id, input, axes);
    }
}

TEMPLATE_TEST_CASE("Normalize adds up long reductions and whole batches", "[pipeline][arithmetic]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const HostBatch input = noise(GENERATE(DType::U8, DType::I16), {{0, 3}, {70'001, 3}, {5, 3}, {999, 3}});
    for (const bool spansBatch : {false, true}) {
        checkAgainstTwoPasses(TestType::id, input, {0}, spansBatch);
        checkAgainstTwoPasses(TestType::id, input, {-1, -2}, spansBatch);
    }
    checkAgainstTwoPasses(TestType::id, noise(input.type, TensorListShape::uniform(66'000, {2})), {0}, true);
}

TEMPLATE_TEST_CASE("A large mean does not cancel the variance", "[pipeline][arithmetic]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    for (const auto& [type, least] : {std::pair{DType::F32, 1.6e7}, {DType::I32, -2e9}, {DType::F64, 1e10}}) {
        checkAgainstTwoPasses(TestType::id, noise(type, {{40'000}}, least, 3), {0});
    }
}

TEMPLATE_TEST_CASE("Normalize gives the shift where there is no deviation", "[pipeline][arithmetic]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    CHECK(
        (normalize(TestType::id, noise(DType::F32, {{50'000}}, 0.1, 1), {{"shift", 3}}).values() == Values(50'000, 3)));
    CHECK(normalize(TestType::id, noise(DType::U8, {{2}}), {{"shift", 3}, {"stddev", 0}}).values() == Values{3, 3});
    CHECK(normalize(TestType::id, noise(DType::F16, TensorListShape::uniform(2, {}))).values() == Values{0, 0});
    CHECK(normalize(TestType::id, noise(DType::U8, {{0, std::int64_t{1} << 40}}), {{"axes", 0}}).bytes.empty());
}

TEMPLATE_TEST_CASE("Normalize rounds halves away from zero, and saturates", "[pipeline][arithmetic]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const HostBatch input = HostBatch::of(DType::F32, {{7}}, {0x1.fffffep-2, 0.5, 2.5, -2.5, 254.5, 1e20, NAN});
    const auto convert = [&](DType type) {
        return normalize(TestType::id, input, {{"mean", 0}, {"stddev", 1}, {"dtype", type}}).values();
    };
    CHECK(convert(DType::U8) == Values{0, 1, 3, 0, 255, 255, 0});
    CHECK(convert(DType::I8) == Values{0, 1, 3, -3, 127, 127, 0});
    CHECK(convert(DType::I32) == Values{0, 1, 3, -3, 255, INT32_MAX, 0});
}

TEMPLATE_TEST_CASE("A sample's scalar mean serves all of its groups", "[pipeline][arithmetic]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const HostBatch input = HostBatch::of(DType::U8, {{1, 2}, {0, 2}, {1, 1}}, {4, 8, 9});
    const HostBatch means = HostBatch::of(DType::F32, TensorListShape::uniform(3, {}), {2, 0, 5});
    CHECK(normalize(TestType::id, input, {{"axes", 0}, {"stddev", 2}}, {{"mean", means}}).values() == Values{1, 3, 2});
}

TEST_CASE("Normalize names an argument that is wrong", "[pipeline][arithmetic]") {
    const HostBatch input = HostBatch::of(DType::U8, {{2, 2}, {2, 3}}, Values(10), "HW");
    const HostBatch columns = HostBatch::of(DType::F32, {{1, 2}, {1, 2}}, Values(4));
    const auto run = [&](OperatorArguments arguments, const std::map<std::string, HostBatch>& perSample = {}) {
        return normalize(Cpu::id, input, std::move(arguments), perSample);
    };
    CHECK_REFUSED(run({{"axes", 0}, {"axis_names", "H"}}), std::invalid_argument, "cannot be given with 'axis_names'");
    CHECK_REFUSED(run({{"axes", std::vector<int>{}}}), std::invalid_argument, "'axes' needs at least one axis");
    CHECK_REFUSED(run({{"epsilon", -1}}), std::invalid_argument, "'epsilon' is -1");
    CHECK_REFUSED(run({{"dtype", DType::Bool}}), std::invalid_argument, "'dtype' is bool");
    CHECK_REFUSED(run({{"batch", true}}, {{"mean", columns}}), std::invalid_argument, "when 'batch' is true");

    CHECK_REFUSED(run({{"axes", -3}}), BatchError, "'axes' has -3, and the input's rank is 2");
    CHECK_REFUSED(run({{"axes", {1, -1}}}), BatchError, "'axes' has axis 1 twice");
    CHECK_REFUSED(run({{"axis_names", "C"}}), BatchError, "has C, and the input's layout is 'HW'");
    CHECK_REFUSED(run({{"axes", 0}, {"batch", true}}), BatchError, "found [2, 3] after [2, 2]");
    CHECK_REFUSED(run({}, {{"stddev", columns}}), BatchError,
                  "sample 1: the argument 'stddev' needs the shape [1, 3], found [1, 2]");
}
