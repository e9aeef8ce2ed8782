// External inputs from the host.

#include <array>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <thread>
#include <vector>

#include "Support/Checks.h"

import Keel.Test.Batches;

using namespace keel;
using namespace keel::test;

namespace {

PipelineGraph passing(const OperatorArguments& arguments = {}, const BatchDeclaration& declared = {}) {
    PipelineGraph graph;
    graph.output(graph.input("x", declared, arguments));
    return graph;
}

HostBatch filled(std::size_t samples, double value) {
    return HostBatch::of(DType::I32, TensorListShape::uniform(samples, {2}), std::vector(2 * samples, value));
}

}  // namespace

TEMPLATE_TEST_CASE("Fed batches vary in size, and may be scattered, empty or reused at once", "[pipeline][executor]",
                   Cpu, Cuda) {
    contextOn(TestType::id);
    const bool onGpu = TestType::id.type == DeviceType::Cuda;
    Pipeline pipeline{passing({{"device", onGpu ? "gpu" : "cpu"}}, {.layout = "W"}), {.batchSize = 3}};
    std::array<std::int32_t, 3> data{1, 2, 3};
    pipeline.feed("x", {std::vector<void*>{&data[2], nullptr, data.data()}, DType::I32, {{1}, {0}, {2}}},
                  {.origin = "frame 9"});
    data.fill(0);
    pipeline.feed("x", filled(1, 5).view());
    CHECK(pipeline.queuedBatches("x") == 2);
    pipeline.prefetch();

    const PipelineOutputs outputs = pipeline.next();
    CHECK(HostBatch::copyOf(outputs, 0) == HostBatch::of(DType::I32, {{1}, {0}, {2}}, {3, 1, 2}, "W"));
    CHECK(outputs.origin(0, 2) == "frame 9");
    outputs.copySamples(0, std::array<void*, 3>{nullptr, nullptr, &data[1]});
    CHECK(data == std::array{0, 1, 2});
    CHECK(fetch(pipeline)[0].values() == std::vector{5.0, 5.0});
}

TEST_CASE("A batch is borrowed if the input or the feed says so", "[pipeline][executor]") {
    const bool noCopy = GENERATE(true, false);
    const std::optional<bool> borrow = GENERATE(std::optional<bool>{}, true, false);
    Pipeline pipeline{passing({{"no_copy", noCopy}}), {.batchSize = 2}};
    const HostBatch batch = filled(2, 4);
    pipeline.feed("x", batch.view(), {.borrow = borrow});
    pipeline.run();
    CHECK((pipeline.next()[0][0].data == batch.bytes.data()) == borrow.value_or(noCopy));
}

TEST_CASE("A wrong feed or run is refused at that call, and changes nothing", "[pipeline][executor]") {
    Pipeline pipeline{passing({}, {DType::I32, 1, "W"}), {.batchSize = 2}};
    const auto feed = [&](const HostBatch& batch) { pipeline.feed("x", batch.view()); };
    CHECK_REFUSED(pipeline.feed("y", filled(1, 0).view()), std::invalid_argument, "no input 'y'; it has x");
    CHECK_REFUSED(feed(filled(3, 0)), std::invalid_argument, "takes 1 to 2 samples, found 3");
    CHECK_REFUSED(feed(filled(0, 0)), std::invalid_argument, "found 0");
    CHECK_REFUSED(feed(HostBatch::of(DType::U8, {{1}}, {0})), std::invalid_argument, "the type int32, found uint8");
    CHECK_REFUSED(feed(HostBatch::of(DType::I32, {{1, 1}}, {0})), std::invalid_argument, "the rank 1, found 2");
    CHECK_REFUSED(feed(HostBatch::of(DType::I32, {{1}}, {0}, "C")), std::invalid_argument, "the layout W, found C");
    CHECK_REFUSED(pipeline.feed("x", {nullptr, DType::I32, {{1}}}), std::invalid_argument, "null address");
    CHECK_REFUSED(pipeline.run(), std::logic_error, "'x' has 0 batches queued and needs 1");
    feed(filled(1, 6));
    CHECK_REFUSED(pipeline.prefetch(), std::logic_error, "'x' has 1 batches queued and needs 2");
    pipeline.run();
    CHECK(fetch(pipeline)[0].values() == std::vector{6.0, 6.0});
}

TEST_CASE("Inputs that disagree on a batch's size lose that batch alone", "[pipeline][executor]") {
    PipelineGraph graph = passing();
    graph.output(graph.input("a"));
    Pipeline pipeline{graph, {.batchSize = 2, .async = GENERATE(true, false)}};
    CHECK(pipeline.inputs().front().name == "a");
    for (const int samples : {1, 2}) {
        pipeline.feed("a", filled(2, samples).view());
        pipeline.feed("x", filled(samples, samples).view());
    }
    CHECK_REFUSED(pipeline.run(), std::invalid_argument, "'a' was fed 2 samples and 'x' 1");
    pipeline.run();
    CHECK(fetch(pipeline) == std::vector{filled(2, 2), filled(2, 2)});
}

TEST_CASE("An input can repeat its last batch", "[pipeline][executor]") {
    Pipeline pipeline{passing({{"repeat_last", true}, {"no_copy", GENERATE(false, true)}}), {}};
    CHECK_THROWS_AS(pipeline.run(), std::logic_error);
    pipeline.feed("x", filled(1, 1).view());
    pipeline.prefetch();
    pipeline.feed("x", filled(1, 2).view());
    pipeline.prefetch();
    for (const int value : {1, 1, 2, 2}) CHECK(fetch(pipeline)[0] == filled(1, value));
}

TEST_CASE("A blocking input waits for another thread to feed it", "[pipeline][executor]") {
    constexpr int batches = 300;
    Pipeline pipeline{passing({{"blocking", true}}), {.batchSize = 3, .async = GENERATE(true, false)}};
    pipeline.prefetch();
    const std::jthread producer{[&] {
        for (int i = 0; i < batches; ++i) pipeline.feed("x", filled(1 + i % 3, i).view());
    }};
    int wrong = 0;
    for (int i = 0; i < batches; ++i) {
        wrong += fetch(pipeline)[0] != filled(1 + i % 3, i);
        pipeline.run();
    }
    CHECK(wrong == 0);
}
