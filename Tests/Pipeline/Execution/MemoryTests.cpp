#include <malloc.h>

// A pipeline's memory: that it settles, is reported and can be capped.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "Pipeline/Execution/Counter.h"
#include "Support/Checks.h"

import Keel.Test.Batches;

using namespace keel;
using namespace keel::test;

namespace {

Edge on(DeviceId device, const Edge& edge) {
    contextOn(device);
    return device.type == DeviceType::Cuda ? edge.gpu() : edge;
}

std::size_t askedFor(const OutOfMemory& error) {
    const std::string message = error.what();
    const std::string before = "needs to be at least ";
    return std::stoull(message.substr(message.find(before) + before.size()));
}

class Hoarder final : public BatchOperator {
public:
    explicit Hoarder(const OperatorSetup& setup) : kept_(setup.allocator()(MemoryKind::Host, 12345)) {}

    std::vector<OutputDescription> setup(const Workspace& workspace) const override {
        return {{DType::U8, TensorListShape::uniform(workspace.batchSize, {100})}};
    }
    void run(const Workspace& workspace) override { workspace.scratchpad().allocateHost<char>(1 << 20); }

private:
    std::shared_ptr<void> kept_;
};

/// What the process has from malloc. Older systems have no mallinfo2, and newer ones deprecate this.
std::int64_t heapBytes() {
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
    const auto heap = mallinfo();
#pragma GCC diagnostic pop
    return std::int64_t{heap.uordblks} + heap.hblkhd;
}

}  // namespace

TEMPLATE_TEST_CASE("Memory is flat over 10,000 ragged batches", "[pipeline][executor]", Cpu, Cuda) {
    PipelineGraph graph;
    Edge images = graph.add("Resize", {on(TestType::id, graph.input("x", {.layout = "HWC"}))}, {{"resize_shorter", 6}});
    graph.output(graph.add("Cast", {graph.add("Flip", {images})}, {{"dtype", DType::F32}}));
    Pipeline pipeline{graph, {.batchSize = 8, .threads = 1}};

    std::mt19937 random{7};
    std::vector<std::uint8_t> pixels(8 * 32 * 32 * 3);
    const auto feedAndRun = [&] {
        std::vector<TensorShape> shapes(1 + random() % 8);
        const auto side = [&] { return static_cast<std::int64_t>(8 + random() % 25); };
        for (TensorShape& shape : shapes) shape = {side(), side(), 3};
        pipeline.feed("x", {pixels.data(), DType::U8, shapes});
        pipeline.run();
    };
    feedAndRun();
    std::vector<std::size_t> held;
    std::vector<std::int64_t> uncounted;
    for (int batch = 0; batch < 10'000; ++batch) {
        feedAndRun();
        pipeline.next();
        const PipelineMemory memory = pipeline.memory();
        if (batch % 1000 != 999) continue;
        held.push_back(memory.hostBytes + memory.deviceBytes);
        uncounted.push_back(heapBytes() - static_cast<std::int64_t>(memory.hostBytes));
    }
    // That is four bytes a batch. On a GPU the heap is the driver's too.
    if (TestType::id.type == DeviceType::Cpu) CHECK(uncounted.back() - uncounted[1] < 32'000);
    // A larger batch than any before may still come. And each operator of each batch that a GPU has yet to finish holds
    // a pinned block, so the pool reaches its high-water mark only when the GPU has once been that far behind.
    constexpr std::size_t blockBytes = 128 << 10;
    const std::size_t blocksInFlight = TestType::id.type == DeviceType::Cuda ? 3 * 2 : 0;
    CHECK(held.back() - held.front() <= (1 + blocksInFlight) * blockBytes);
    for (const OperatorMemory& entry : pipeline.memory().operators) {
        CHECK(entry.outputs[0].heldBytes <= 2 * (entry.outputs[0].largestBatchBytes * 5 / 4));
    }
}

TEST_CASE("Memory is reported for each operator", "[pipeline][executor]") {
    PipelineGraph graph{.types = {{.name = "Hoarder", .make = makeOperator<Hoarder>, .inputs = {0, 0}}}};
    graph.output(graph.add("Hoarder", {}, {{"name", "hoarder"}}));
    Pipeline pipeline{graph, {.batchSize = 4, .threads = 1, .async = false, .depth = 3}};
    pipeline.prefetch();

    const PipelineMemory memory = pipeline.memory();
    REQUIRE(memory.operators.size() == 1);
    const OperatorMemory& hoarder = memory.operators[0];
    CHECK(hoarder.name == "hoarder");
    CHECK(hoarder.outputs[0].largestSampleBytes == 100);
    CHECK(hoarder.outputs[0].largestBatchBytes == 400);
    CHECK(hoarder.outputs[0].heldBytes == 1200);
    CHECK(hoarder.lastingBytes == 12345);
    CHECK(hoarder.scratchBytes >= 1 << 20);
    CHECK(memory.hostBytes == ThreadPool::workspaceBytesPerThread + 1200 + 12345 + hoarder.scratchBytes);
    CHECK(memory.deviceBytes == 0);
}

TEMPLATE_TEST_CASE("A cap that is too small says what it must be, and is never passed", "[pipeline][executor]", Cpu,
                   Cuda) {
    const bool onGpu = TestType::id.type == DeviceType::Cuda;
    PipelineGraph graph;
    graph.output(graph.add("Cast", {on(TestType::id, Counter::addTo(graph))}, {{"dtype", DType::F64}}));

    std::size_t cap = 1000;
    for (int refusals = 0;; ++refusals) {
        REQUIRE(refusals < 20);
        try {
            PipelineOptions options{.batchSize = 1000, .threads = 1, .async = false};
            (onGpu ? options.deviceBytesCap : options.hostBytesCap) = cap;
            Pipeline pipeline{graph, options};
            for (std::uint64_t batch = 0; batch < 4; ++batch) {
                pipeline.run();
                const std::vector<double> values = fetch(pipeline)[0].values();
                CHECK((values == Counter::expected(1000 * batch, 1000)));
            }
            CHECK((onGpu ? pipeline.memory().deviceBytes : pipeline.memory().hostBytes) <= cap);
            CHECK(refusals > 1);
            break;
        } catch (const OutOfMemory& error) {
            REQUIRE(askedFor(error) > cap);
            cap = askedFor(error);
        }
    }
}

TEST_CASE("A batch that passes the cap fails alone", "[pipeline][executor]") {
    PipelineGraph graph;
    graph.output(graph.add("Cast", {graph.input("x")}, {{"dtype", DType::F64}}));
    Pipeline pipeline{graph, {.threads = 1, .hostBytesCap = 3 << 20}};
    std::vector<std::uint8_t> bytes(4 << 20, 9);
    CHECK_THROWS_AS(pipeline.feed("x", {bytes.data(), DType::U8, {{4 << 20}}}), OutOfMemory);
    for (const std::int64_t length : {1 << 20, 1}) pipeline.feed("x", {bytes.data(), DType::U8, {{length}}});
    pipeline.prefetch();
    CHECK_REFUSED(pipeline.next(), OutOfMemory, "(Cast): out of host memory on cpu: wanted 8.00 MiB (8388608 bytes)");
    CHECK(fetch(pipeline)[0].values() == std::vector{9.0});
}

TEST_CASE("A batch that runs out of memory leaves its buffers to those after it", "[pipeline][executor]") {
    PipelineGraph graph;
    const Edge reals = graph.add("Cast", {graph.input("x")}, {{"dtype", DType::F32}});
    graph.output(graph.add("Cast", {reals}, {{"dtype", DType::F32}}));
    Pipeline pipeline{graph, {.threads = 1, .hostBytesCap = 30'000'000}};
    std::vector<std::uint8_t> bytes(4'800'000);
    const auto run = [&](std::int64_t length) {
        pipeline.feed("x", {bytes.data(), DType::U8, {{length}}});
        pipeline.run();
        return pipeline.next()[0].shape().elements();
    };
    for (int i = 0; i < 2; ++i) run(500'000);
    CHECK_THROWS_AS(run(4'800'000), OutOfMemory);
    for (int i = 0; i < 4; ++i) CHECK(run(1'000'000) == 1'000'000);
}

TEST_CASE("One large batch does not swell the copies of small ones", "[pipeline][executor]") {
    PipelineGraph graph;
    graph.output(graph.input("x"));
    Pipeline pipeline{graph, {}};
    std::vector<std::uint8_t> bytes(1 << 20);
    pipeline.feed("x", {bytes.data(), DType::U8, {{1 << 20}}});
    for (int i = 0; i < 50; ++i) pipeline.feed("x", {bytes.data(), DType::U8, {{100}}});
    CHECK(pipeline.memory().operators[0].outputs[0].heldBytes == (1 << 20) + 50 * 125);
}
