// The order, overlap, failure and end of batches.

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <semaphore>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "Pipeline/Execution/Counter.h"
#include "Pipeline/Operators/ForEachSample.h"
#include "Support/Checks.h"

import Keel.Test.Batches;

using namespace keel;
using namespace keel::test;
using namespace std::chrono_literals;

namespace {

/// The counter, the same as fp32 on the device, and that as int64 back on the host.
PipelineGraph throughDevice(DeviceId device, const Counter::Hook& onRun = {}) {
    contextOn(device);
    PipelineGraph graph;
    const Edge counts = Counter::addTo(graph, onRun);
    const Edge reals =
        graph.add("Cast", {device.type == DeviceType::Cuda ? counts.gpu() : counts}, {{"dtype", DType::F32}});
    graph.output(counts);
    graph.output(reals);
    graph.output(graph.add("Cast", {reals.cpu()}, {{"dtype", DType::I64}}));
    return graph;
}

PipelineGraph counting(const Counter::Hook& onRun = {}) {
    PipelineGraph graph;
    graph.output(Counter::addTo(graph, onRun));
    return graph;
}

/// Its state is how many batches it has run, which is its output too.
class Tally final : public BatchOperator {
public:
    explicit Tally(const OperatorSetup& /*setup*/) {}

    std::vector<OutputDescription> setup(const Workspace& workspace) const override {
        return {{DType::I32, TensorListShape::uniform(workspace.batchSize, {})}};
    }
    void run(const Workspace& workspace) override { *workspace.outputs[0][0].as<int>() = batches_++; }
    std::string saveState() const override { return std::to_string(batches_); }
    void restoreState(std::string_view state) override { batches_ = std::stoi(std::string{state}); }

private:
    int batches_ = 0;
};

enum class Moment : std::uint8_t { Making, Running, InASample, Saving, Restoring };

/// Calls `fail` at one moment of its life.
class Failing final : public BatchOperator {
public:
    Failing(Moment moment, void (*fail)()) : moment_(moment), fail_(fail) { reach(Moment::Making); }

    std::vector<OutputDescription> setup(const Workspace& workspace) const override {
        return {{DType::U8, TensorListShape::uniform(workspace.batchSize, {0})}};
    }
    void run(const Workspace& workspace) override {
        hasRun_ = true;
        reach(Moment::Running);
        pipeline::forEachSample(workspace, [&](std::size_t, int) { reach(Moment::InASample); });
    }
    std::string saveState() const override {
        if (hasRun_) reach(Moment::Saving);
        return {};
    }
    void restoreState(std::string_view /*state*/) override { reach(Moment::Restoring); }

    static void live(Moment moment, void (*fail)()) {
        const auto make = [=](const OperatorSetup&) { return std::make_unique<Failing>(moment, fail); };
        PipelineGraph graph{.types = {{.name = "Failing", .make = make, .inputs = {0, 0}}}};
        graph.output(graph.add("Failing"));
        Pipeline pipeline{graph, {.batchSize = 2, .threads = 2}};
        pipeline.restore(pipeline.checkpoint());
        pipeline.run();
        pipeline.next();
    }

private:
    void reach(Moment moment) const {
        if (moment == moment_) fail_();
    }

    Moment moment_;
    void (*fail_)();
    bool hasRun_ = false;
};

}  // namespace

TEMPLATE_TEST_CASE("Batches come in order in every mode", "[pipeline][executor]", Cpu, Cuda) {
    const PipelineOptions options{.batchSize = 5,
                                  .threads = 2,
                                  .async = GENERATE(true, false),
                                  .depth = GENERATE(1, 3),
                                  .hostDepth = GENERATE(std::optional<int>{}, 1, 4)};
    Pipeline pipeline{throughDevice(TestType::id), options};
    CHECK(pipeline.prefetchCount() == options.depth + options.hostDepth.value_or(0));
    pipeline.prefetch();
    int wrong = 0;
    for (std::uint64_t batch = 0; batch < 60; ++batch) {
        const PipelineOutputs outputs = pipeline.next();
        pipeline.run();
        if (batch % 16 == 0) std::this_thread::sleep_for(1ms);  // Room for a wrong overwrite.
        for (std::size_t i = 0; i < 3; ++i)
            wrong += HostBatch::copyOf(outputs, i).values() != Counter::expected(5 * batch, 5);
        wrong += outputs.isOnGpu(1) != (TestType::id.type == DeviceType::Cuda) || outputs.isOnGpu(2);
    }
    CHECK(wrong == 0);
}

TEMPLATE_TEST_CASE("The host runs as far ahead as its queues allow, and no further", "[pipeline][executor]", Cpu,
                   Cuda) {
    std::counting_semaphore<> ran{0};
    const std::optional<int> hostDepth = GENERATE(std::optional<int>{}, 3);
    Pipeline pipeline{throughDevice(TestType::id, [&](const Workspace&) { ran.release(); }),
                      {.depth = 2, .hostDepth = hostDepth}};
    for (int i = 0; i < 10; ++i) pipeline.run();
    for (int i = 0; i < pipeline.prefetchCount(); ++i) CHECK(ran.try_acquire_for(30s));

    PipelineOutputs held = pipeline.next();
    CHECK_FALSE(ran.try_acquire_for(20ms));
    held.release();
    CHECK(ran.try_acquire_for(30s));
    CHECK_FALSE(ran.try_acquire_for(20ms));
}

TEST_CASE("A synchronous pipeline works on the caller's thread", "[pipeline][executor]") {
    std::thread::id worker;
    Pipeline pipeline{counting([&](const Workspace&) { worker = std::this_thread::get_id(); }), {.async = false}};
    pipeline.run();
    CHECK(worker == std::this_thread::get_id());
}

TEST_CASE("A wait that could never end is an error", "[pipeline][executor]") {
    Pipeline pipeline{counting(), {.batchSize = 2, .async = GENERATE(true, false), .depth = 2}};
    CHECK_REFUSED(pipeline.next(), std::logic_error, "no batch is scheduled");
    for (int i = 0; i < 3; ++i) pipeline.run();
    PipelineOutputs first = pipeline.next();
    pipeline.next();
    CHECK_REFUSED(pipeline.next(), std::logic_error, "batch 2 needs the buffers of batch 0");
    CHECK(HostBatch::copyOf(first, 0).values() == Counter::expected(0, 2));
    CHECK_REFUSED(first[1], std::out_of_range, "no output 1");
    first.release();
    CHECK_REFUSED(first[0], std::out_of_range, "released");
    CHECK(fetch(pipeline)[0].values() == Counter::expected(4, 2));
}

TEMPLATE_TEST_CASE("A failed batch names its sample, and the next one runs", "[pipeline][executor]", Cpu, Cuda) {
    const auto failSome = [](const Workspace& workspace) {
        if (workspace.firstSample == 3) throw SampleError(2, "it is mouldy");
        if (workspace.firstSample == 6) throw std::runtime_error("the disk is gone");
    };
    Pipeline pipeline{throughDevice(TestType::id, failSome), {.batchSize = 3, .async = GENERATE(true, false)}};
    for (int i = 0; i < 4; ++i) pipeline.run();
    CHECK(fetch(pipeline)[1].values() == Counter::expected(0, 3));
    CHECK_REFUSED(pipeline.next(), BatchError, "operator 'counter' (Counter), sample 2: it is mouldy");
    CHECK_REFUSED(pipeline.next(), BatchError, "operator 'counter' (Counter): the disk is gone");
    CHECK(fetch(pipeline)[1].values() == Counter::expected(9, 3));
}

TEST_CASE("A lost GPU and a lack of memory keep their types, wherever they strike", "[pipeline][executor]") {
    using enum Moment;
    for (const Moment moment : {Making, Running, InASample, Saving, Restoring}) {
        CAPTURE(moment);
        CHECK_REFUSED(Failing::live(moment, [] { throw FatalDeviceError("it is lost"); }), FatalDeviceError,
                      "it is lost");
        CHECK_REFUSED(Failing::live(moment, [] { throw OutOfMemory(Cpu::id, MemoryKind::Host, 77, 0); }), OutOfMemory,
                      "wanted 77 B");
    }
}

TEST_CASE("An output that is not as declared fails its batch", "[pipeline][executor]") {
    PipelineGraph graph;
    graph.output(Counter::addTo(graph), {.type = DType::I32, .rank = 2});
    Pipeline pipeline{graph, {}};
    pipeline.run();
    CHECK_REFUSED(pipeline.next(), BatchError, "the output 'counter' needs the rank 2, found 1");
}

TEMPLATE_TEST_CASE("A pipeline can go with work in flight, and its outputs outlast it", "[pipeline][executor]", Cpu,
                   Cuda) {
    const PipelineGraph graph = throughDevice(TestType::id);
    for (int round = 0; round < 40; ++round) {
        PipelineOutputs kept;
        {
            Pipeline pipeline{graph, {.batchSize = 50, .threads = 2, .depth = 3}};
            for (int i = 0; i < 8; ++i) pipeline.run();
            if (round % 2 == 0) kept = pipeline.next();
            std::this_thread::sleep_for(round * 10us);
        }
        if (round % 2 == 0) CHECK(HostBatch::copyOf(kept, 1).values() == Counter::expected(0, 50));
    }
}

TEST_CASE("Outputs may be released on another thread", "[pipeline][executor]") {
    Pipeline pipeline{counting(), {.batchSize = 4, .depth = 2}};
    pipeline.prefetch();
    std::atomic<int> wrong = 0;
    std::jthread consumer;
    for (std::uint64_t batch = 0; batch < 200; ++batch) {
        consumer = std::jthread{[&wrong, batch, outputs = pipeline.next()]() mutable {
            wrong += HostBatch::copyOf(outputs, 0).values() != Counter::expected(4 * batch, 4);
            outputs.release();
        }};
        pipeline.run();
    }
    consumer.join();
    CHECK(wrong == 0);
}

TEST_CASE("A checkpoint holds an operator's state as of the last batch taken", "[pipeline][executor]") {
    PipelineGraph graph{.types = {{.name = "Tally", .make = makeOperator<Tally>, .inputs = {0, 0}}}};
    graph.output(graph.add("Tally"));
    Pipeline first{graph, {.depth = 4}};
    first.prefetch();
    first.next();
    first.next();
    const std::string checkpoint = first.checkpoint("epoch 7");
    CHECK_REFUSED(first.restore(checkpoint), std::logic_error, "before the first run");

    Pipeline second{graph, {}};
    CHECK(second.restore(checkpoint) == "epoch 7");
    CHECK(second.checkpoint("epoch 7") == checkpoint);
    second.run();
    CHECK(fetch(second)[0].values() == std::vector{2.0});
    CHECK_REFUSED((Pipeline{graph, {.checkpoints = false}}.checkpoint()), std::logic_error, "checkpointing off");
}

TEST_CASE("A pipeline on the CPU never starts the CUDA driver", "[pipeline][executor]") {
    const auto hasDriver = [] {
        return std::ranges::any_of(std::filesystem::directory_iterator{"/proc/self/fd"}, [](const auto& descriptor) {
            std::error_code closed;
            return std::filesystem::read_symlink(descriptor, closed).string().starts_with("/dev/nvidia");
        });
    };
    if (hasDriver()) SKIP("an earlier test has started it; run this one alone");
    PipelineGraph graph;
    graph.output(graph.add("Cast", {graph.input("x")}, {{"dtype", DType::F32}}));
    Pipeline pipeline{graph, {}};
    pipeline.feed("x", HostBatch::of(DType::U8, {{1}}, {7}).view(), {.from = {.stream = nullptr, .wait = true}});
    pipeline.run();
    float value = 0;
    pipeline.next(nullptr).copy(0, &value, {.stream = nullptr});
    CHECK(value == 7);
    CHECK_FALSE(hasDriver());
}
