#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "Support/Checks.h"

import Keel.Test.Batches;

using namespace keel;
using namespace keel::test;

namespace {

using Values = std::vector<double>;
using Shares = std::map<double, double>;
using PerSample = std::map<std::string, HostBatch>;

constexpr int many = 20'000;

HostBatch flip(DeviceId device, OperatorArguments arguments, const PerSample& perSample = {}) {
    return runOperator(device, "random__CoinFlip", {}, std::move(arguments), perSample).front();
}

HostBatch uniform(DeviceId device, OperatorArguments arguments, const PerSample& perSample = {}) {
    return runOperator(device, "random__Uniform", {}, std::move(arguments), perSample).front();
}

/// Only these values come up, each within four standard deviations of its share.
void checkShares(const Values& values, const Shares& shares) {
    Shares counts;
    for (const double value : values) ++counts[value];
    CHECK(counts.size() == shares.size());
    for (const auto& [value, share] : shares) {
        const double expected = share * static_cast<double>(values.size());
        CAPTURE(value);
        CHECK(std::abs(counts[value] - expected) <= 4 * std::sqrt(expected * (1 - share)));
    }
}

/// The first twelve samples of a pipeline.
Values twelveSamples(DeviceId device, const std::string& type, OperatorArguments arguments, int batchSize,
                     std::uint64_t seed) {
    arguments.insert({{"device", device.type == DeviceType::Cuda ? "gpu" : "cpu"}, {"shape", 5000}});
    PipelineGraph graph;
    graph.output(graph.add(type, {}, std::move(arguments)));
    Pipeline pipeline{graph, {.batchSize = batchSize, .threads = 2, .device = device, .seed = seed, .async = false}};
    Values all;
    for (int done = 0; done < 12; done += batchSize) {
        pipeline.run();
        const Values values = fetch(pipeline).front().values();
        all.insert(all.end(), values.begin(), values.end());
    }
    return all;
}

}  // namespace

TEMPLATE_TEST_CASE("A coin comes up as often as its probability", "[pipeline][random]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    checkShares(flip(TestType::id, {{"shape", many}}).values(), {{0, 0.5}, {1, 0.5}});

    const HostBatch probabilities = HostBatch::of(DType::F32, TensorListShape::uniform(4, {}), {0, 0.1, 1, 7});
    const HostBatch coins =
        flip(TestType::id, {{"shape", many}, {"dtype", DType::Bool}}, {{"probability", probabilities}});
    CHECK(coins.type == DType::Bool);
    checkShares(coins.values(0), {{0, 1}});
    checkShares(coins.values(1), {{0, 0.9}, {1, 0.1}});
    checkShares(coins.values(2), {{1, 1}});
    checkShares(coins.values(3), {{1, 1}});
}

TEMPLATE_TEST_CASE("Uniform covers a range evenly, and leaves out its end", "[pipeline][random]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    for (const DType type : {DType::F32, DType::F64}) {
        Values halves = uniform(TestType::id, {{"shape", many}, {"dtype", type}}).values();
        for (double& value : halves) value = std::floor(2 * value);
        checkShares(halves, {{-2, 0.25}, {-1, 0.25}, {0, 0.25}, {1, 0.25}});
    }
    const HostBatch ranges = HostBatch::of(DType::F32, {{2}, {2}}, {1, 0x1.000002p0, -0x1.000002p9, -0x1p9});
    const HostBatch narrow = uniform(TestType::id, {{"shape", 100}}, {{"range", ranges}});
    checkShares(narrow.values(0), {{1, 1}});
    checkShares(narrow.values(1), {{-0x1.000002p9, 1}});
}

TEMPLATE_TEST_CASE("Uniform integers are rounded from a truncated range", "[pipeline][random]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    checkShares(uniform(TestType::id, {{"shape", many}, {"range", {-1.6, 3.6}}, {"dtype", DType::I32}}).values(),
                {{-1, 0.125}, {0, 0.25}, {1, 0.25}, {2, 0.25}, {3, 0.125}});
    checkShares(uniform(TestType::id, {{"shape", many}, {"range", {254, 258}}, {"dtype", DType::U8}}).values(),
                {{254, 0.125}, {255, 0.875}});
}

TEMPLATE_TEST_CASE("Uniform chooses evenly among values", "[pipeline][random]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    checkShares(uniform(TestType::id, {{"shape", many}, {"values", {0.5, 0.5, -3.0, 8.0}}}).values(),
                {{0.5, 0.5}, {-3, 0.25}, {8, 0.25}});

    const HostBatch chosen = uniform(TestType::id, {{"shape", many}, {"dtype", DType::I8}},
                                     {{"values", HostBatch::of(DType::F32, {{1}, {2}}, {2.5, -4, 300})}});
    checkShares(chosen.values(0), {{3, 1}});
    checkShares(chosen.values(1), {{-4, 0.5}, {127, 0.5}});
}

TEMPLATE_TEST_CASE("Random samples are scalars unless they are given a shape", "[pipeline][random]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const HostBatch coins = flip(TestType::id, {});
    CHECK(coins.type == DType::I32);
    CHECK(coins.shape == TensorListShape::uniform(3, {}));
    CHECK(uniform(TestType::id, {}).type == DType::F32);
    CHECK(uniform(TestType::id, {{"shape", {2, 0}}}).shape == TensorListShape::uniform(3, {2, 0}));

    const TensorListShape ragged{{2, 3}, {0, 1}, {1, 4}};
    const HostBatch extents = HostBatch::of(DType::I32, TensorListShape::uniform(3, {2}), {2, 3, 0, 1, 1, 4});
    const HostBatch shaped = uniform(TestType::id, {{"seed", 4}}, {{"shape", extents}});
    CHECK(shaped.shape == ragged);
    CHECK(runOperator(TestType::id, "random__Uniform", {HostBatch::of(DType::U8, ragged, Values(10), "HW")},
                      {{"seed", 4}})[0] == shaped);
}

TEMPLATE_TEST_CASE("Draws follow from the seed, and not the device or batch size", "[pipeline][random]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const std::vector<std::pair<std::string, OperatorArguments>> operators{
        {"random__CoinFlip", {}},
        {"random__Uniform", {{"range", {-0.3, 77.7}}, {"dtype", DType::F64}}},
        {"random__Uniform", {{"values", {1, 2, 3}}}}};
    for (auto [type, arguments] : operators) {
        const Values values = twelveSamples(Cpu::id, type, arguments, 12, 1);
        CHECK_FALSE(std::equal(values.begin(), values.begin() + 5000, values.begin() + 5000));
        CHECK((twelveSamples(TestType::id, type, arguments, 3, 1) == values));
        CHECK((twelveSamples(TestType::id, type, arguments, 3, 2) != values));

        arguments["seed"] = 9;
        CHECK((twelveSamples(TestType::id, type, arguments, 4, 1) == twelveSamples(Cpu::id, type, arguments, 6, 2)));
    }
}

TEST_CASE("Random operators name an argument that is wrong", "[pipeline][random]") {
    using Refusal = std::invalid_argument;
    CHECK_REFUSED(flip(Cpu::id, {{"probability", NAN}}), Refusal, "'probability' is not a number");
    CHECK_REFUSED(flip(Cpu::id, {{"shape", {2, -1}}}), Refusal, "'shape' has -1");
    CHECK_REFUSED(flip(Cpu::id, {{"shape", {1 << 30, 1 << 30}}}), Refusal, "more than 2^56 elements");
    CHECK_REFUSED(uniform(Cpu::id, {{"range", {1, 1}}}), Refusal, "'range' is [1, 1)");
    CHECK_REFUSED(uniform(Cpu::id, {{"range", {0.F, INFINITY}}}), Refusal, "expected finite bounds");
    CHECK_REFUSED(uniform(Cpu::id, {{"range", 1}}), Refusal, "'range' needs two values, found 1");
    CHECK_REFUSED(uniform(Cpu::id, {{"range", {0, 1}}, {"values", 1}}), Refusal, "cannot be given with 'values'");
    CHECK_REFUSED(uniform(Cpu::id, {{"values", Values{}}}), Refusal, "'values' needs at least one value");
    CHECK_REFUSED(uniform(Cpu::id, {{"dtype", DType::Bool}}), Refusal, "'dtype' is bool");

    const HostBatch pairs = HostBatch::of(DType::F32, {{2}, {2}}, {0, 1, 3, 2});
    CHECK_REFUSED(uniform(Cpu::id, {}, {{"range", pairs}}), BatchError, "sample 1: the argument 'range' is [3, 2)");
    CHECK_REFUSED(runOperator(Cpu::id, "random__CoinFlip", {pairs}, {{"shape", 1}}), Refusal, "given with an input");
}
