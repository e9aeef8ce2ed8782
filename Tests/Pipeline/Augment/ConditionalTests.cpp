// What the executor does about branches: their samples, draws, errors and memory.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "Pipeline/Execution/Counter.h"
#include "Support/Checks.h"

import Keel.Test.Batches;

using namespace keel;
using namespace keel::test;

namespace {

constexpr auto split = "_conditional__Split";
constexpr auto merge = "_conditional__Merge";

Edge on(DeviceId device, const Edge& edge) {
    contextOn(device);
    return device.type == DeviceType::Cuda ? edge.gpu() : edge;
}

Edge plus(PipelineGraph& graph, const Edge& edge, int amount) {
    return graph.add("ArithmeticGenericOp", {edge},
                     {{"expression_desc", "add(&0 $0:int32)"}, {"integer_constants", amount}});
}

HostBatch scalars(const std::vector<double>& values) {
    return HostBatch::of(DType::I32, TensorListShape::uniform(values.size(), {}), values);
}

/// A chain of conditionals in which each sample takes one branch at random, where three operators add 3 to it.
Edge anyOf(PipelineGraph& graph, const Edge& data, Edge draw, int branches) {
    if (branches == 0) return plus(graph, plus(graph, plus(graph, data, 1), 1), 1);
    const Edge stops = graph.add("random__CoinFlip", {draw}, {{"probability", 1.0 / (branches + 1)}});
    const auto [here, further] = graph.add<2>(split, {data}, {{"predicate", stops}});
    draw = graph.add<2>(split, {draw}, {{"predicate", stops}})[1];
    return graph.add(merge, {anyOf(graph, here, {}, 0), anyOf(graph, further, draw, branches - 1)},
                     {{"predicate", stops}});
}

}  // namespace

TEMPLATE_TEST_CASE("A draw in a branch depends on the seed and the sample's number alone",
                   "[pipeline][conditional][small]", Cpu, Cuda) {
    PipelineGraph graph;
    const Edge coin = graph.add("random__CoinFlip");
    const Edge like = on(TestType::id, coin);
    const auto draw = [&](const Edge& input) { return graph.add("random__Uniform", {input}, {{"seed", 9}}); };
    const auto [heads, tails] = graph.add<2>(split, {like}, {{"predicate", coin}});
    graph.output(graph.add(merge, {draw(heads), draw(tails)}, {{"predicate", coin}}));
    graph.output(draw(like));

    Pipeline pipeline{graph, {.batchSize = 3, .threads = 2, .seed = 4}};
    std::string checkpoint;
    std::vector<HostBatch> last;
    for (int batch = 0; batch < 12; ++batch) {
        checkpoint = pipeline.checkpoint();
        pipeline.run();
        last = fetch(pipeline);
        CHECK(last[0] == last[1]);
    }
    Pipeline resumed{graph, {.batchSize = 3, .threads = 1}};
    resumed.restore(checkpoint);
    resumed.run();
    CHECK(fetch(resumed) == last);
}

TEMPLATE_TEST_CASE("Branches share memory, which levels off and keeps to a cap", "[pipeline][conditional]", Cpu, Cuda) {
    constexpr int batchSize = 64;
    constexpr std::size_t batchBytes = batchSize * 500 * sizeof(std::int32_t);  // On average.
    const bool onGpu = TestType::id.type == DeviceType::Cuda;
    PipelineGraph graph;
    const Edge counts = on(TestType::id, Counter::addTo(graph));
    PipelineGraph straight = graph;
    straight.output(plus(straight, counts, 0));
    const Edge draw = graph.add("random__CoinFlip");
    graph.output(plus(graph, anyOf(graph, anyOf(graph, counts, draw, 11), draw, 11), -6));

    // Returns what the pipeline holds on its device after each batch.
    const auto run = [&](const PipelineGraph& ran, std::optional<std::size_t> cap, std::uint64_t batches) {
        PipelineOptions options{.batchSize = batchSize, .threads = 1, .seed = 2};
        (onGpu ? options.deviceBytesCap : options.hostBytesCap) = cap;
        Pipeline pipeline{ran, options};
        std::vector<std::size_t> held;
        for (std::uint64_t batch = 0; batch < batches; ++batch) {
            pipeline.run();
            const std::vector<double> values = fetch(pipeline)[0].values();
            REQUIRE((values == Counter::expected(batch * batchSize, batchSize)));
            held.push_back(onGpu ? pipeline.memory().deviceBytes : pipeline.memory().hostBytes);
        }
        return held;
    };
    const std::vector<std::size_t> held = run(graph, std::nullopt, 150);
    // The branches write six batches in all, of which a little over two are needed at once.
    CHECK(held.back() < run(straight, std::nullopt, 150).back() + 4 * batchBytes);
    CHECK(held.back() - held[30] < batchBytes);
    CHECK(std::ranges::max(run(graph, held.back(), 50)) <= held.back());
    CHECK_THROWS_AS(run(graph, held.front() - 2 * batchBytes, 1), OutOfMemory);
}

TEST_CASE("An error in a branch names the sample's place in the whole batch, and its origin",
          "[pipeline][conditional]") {
    PipelineGraph graph;
    const Edge index = graph.input("index");
    const OperatorArguments ifIndex{{"predicate", index}};
    const Edge rows = graph.add<2>(split, {graph.input("rows")}, ifIndex)[0];
    const auto [given, zeros] = graph.add<2>(split, {index}, ifIndex);
    graph.output(graph.add(merge, {graph.add("TensorSubscript", {rows}, {{"at_0", given}}), zeros}, ifIndex));
    Pipeline pipeline{graph, {.batchSize = 3, .threads = 1}};
    const auto run = [&](const std::vector<double>& indices) {
        pipeline.feed("index", scalars(indices).view(), {.origin = "indices"});
        pipeline.feed("rows", HostBatch::of(DType::I32, TensorListShape::uniform(3, {2}), {1, 2, 3, 4, 5, 6}).view(),
                      {.origin = "table"});
        pipeline.run();
    };
    run({0, 1, 2});
    CHECK_REFUSED(pipeline.next(), BatchError, "(TensorSubscript), sample 2 from 'table': the argument 'at_0' is 2");
    run({0, -2, 1});
    const PipelineOutputs outputs = pipeline.next();
    CHECK(HostBatch::copyOf(outputs, 0) == scalars({0, 3, 6}));
    CHECK(outputs.origin(0, 0) == "indices");
    CHECK(outputs.origin(0, 1) == "table");
}

TEST_CASE("Splits and merges that do not pair up are refused", "[pipeline][conditional]") {
    PipelineGraph graph;
    const Edge a = graph.input("a");
    const Edge b = graph.input("b");
    const auto [yes, no] = graph.add<2>(split, {a}, {{"predicate", a}});
    const auto run = [&](const Edge& output) {
        graph.output(output);
        Pipeline pipeline{graph, {.batchSize = 2, .threads = 1}};
        pipeline.feed("a", scalars({1, 0}).view());
        pipeline.feed("b", scalars({0, 1}).view());
        pipeline.run();
        pipeline.next();
    };
    SECTION("An output in a branch") {
        CHECK_REFUSED(run(yes), std::invalid_argument, "is inside a branch: merge it first");
    }
    SECTION("A branch with the whole batch") {
        CHECK_REFUSED(run(graph.add("Stack", {yes, b})), std::invalid_argument, "not inside the same conditionals");
    }
    SECTION("No condition") {
        CHECK_REFUSED(run(graph.add(merge, {yes, no})), std::invalid_argument, "its 'predicate'");
    }
    SECTION("Another condition") {
        CHECK_REFUSED(run(graph.add(merge, {yes, no}, {{"predicate", b}})), BatchError,
                      "different conditions split them");
    }
    SECTION("Branches of two types") {
        const Edge real = graph.add("Cast", {no}, {{"dtype", DType::F32}});
        CHECK_REFUSED(run(graph.add(merge, {yes, real}, {{"predicate", a}})), BatchError, "one branch gives int32");
    }
    SECTION("A condition that is no scalar") {
        CHECK_REFUSED(run(graph.add(merge, {yes, no}, {{"predicate", graph.add("Stack", {a})}})), BatchError,
                      "a condition must be a scalar, found the shape [1]");
    }
    SECTION("An operand that is no bool") {
        const OperatorArguments names{{"expression_name", "or"}, {"expression_side", "left"}};
        CHECK_REFUSED(run(graph.add("_conditional__ValidateLogical", {a}, names)), BatchError,
                      "the left operand of 'or' must be bool");
    }
}

TEMPLATE_TEST_CASE("The shapes of a device's batches serve later operators, batch after batch",
                   "[pipeline][conditional][small]", Cpu, Cuda) {
    PipelineGraph graph;
    const Edge counts = plus(graph, on(TestType::id, Counter::addTo(graph)), 0);
    const Edge shape = graph.add("_Shape", {counts}, {{"device", "cpu"}});
    graph.output(graph.add("Reshape", {counts, shape}));
    graph.output(on(TestType::id, plus(graph, shape, 1)));
    Pipeline pipeline{graph, {.batchSize = 2, .threads = 1, .depth = 4}};
    for (const OperatorMemory& entry : pipeline.memory().operators) CHECK_FALSE(entry.name.ends_with(".cpu()"));
    pipeline.prefetch();
    for (std::uint64_t first = 0; first < 40; first += 2) {
        const std::vector<HostBatch> outputs = fetch(pipeline);
        pipeline.run();
        CHECK((outputs[0].values() == Counter::expected(first, 2)));
        CHECK(outputs[1].values() == std::vector{static_cast<double>(Counter::lengthOf(first) + 1),
                                                 static_cast<double>(Counter::lengthOf(first + 1) + 1)});
    }
}
