// Feeds and outputs on the caller's streams.

#include <cuda_runtime_api.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <thread>
#include <vector>

#include "Support/Checks.h"
#include "Support/Faults.h"
#include "Support/Gate.h"

import Keel.Test.Batches;

using namespace keel;
using namespace keel::test;
using namespace std::chrono_literals;

namespace {

constexpr std::int64_t length = 1 << 20;

/// A caller with a stream and some memory on the GPU, and a pipeline that has allocated all that it will.
struct Caller {
    Caller(bool inputOnGpu, bool hasOperator, std::optional<cudaStream_t> pipelineStream = {})
        : pipeline(graphOf(inputOnGpu, hasOperator), {.stream = pipelineStream, .depth = 1}) {
        for (int i = 0; i < 3; ++i) feedFromHost(0);
        for (int i = 0; i < 3; ++i) pipeline.run();
        for (int i = 0; i < 3; ++i) pipeline.next();
        context.fillBytes(memory.data(), 0, length);
        context.synchronize();
    }

    static PipelineGraph graphOf(bool inputOnGpu, bool hasOperator) {
        PipelineGraph graph;
        const Edge x = graph.input("x", {}, {{"device", inputOnGpu ? "gpu" : "cpu"}}).gpu();
        graph.output(hasOperator ? graph.add("Cast", {x}, {{"dtype", DType::I8}}) : x);
        return graph;
    }

    void feedFromHost(std::uint8_t value) {
        std::vector<std::uint8_t> bytes(length, value);
        pipeline.feed("x", {bytes.data(), DType::U8, {{length}}});
    }

    std::int64_t countInMemory(std::uint8_t value) {
        std::vector<std::uint8_t> bytes(length);
        context.download(std::as_writable_bytes(std::span{bytes}), memory.data());
        return std::ranges::count(bytes, value);
    }

    CudaExecutionContext context{Cuda::id};
    cudaStream_t stream = context.getStream();
    Buffer memory = context.allocate(length);
    Pipeline pipeline;
};

}  // namespace

TEST_CASE("The next batch does not overwrite an output that a stalled stream has yet to read", "[pipeline][cuda]") {
    contextOn(Cuda::id);
    Caller caller{GENERATE(false, true), GENERATE(false, true)};
    const bool shares = GENERATE(false, true);
    {
        const Gate gate{caller.stream};
        caller.feedFromHost(1);
        caller.pipeline.run();
        if (shares) {
            const PipelineOutputs outputs = caller.pipeline.next(caller.stream);
            caller.context.copy(caller.memory.data(), outputs[0][0].data, length);
        } else {
            caller.pipeline.next().copy(0, caller.memory.data(), {.onGpu = true, .stream = caller.stream});
        }
        caller.feedFromHost(2);
        caller.pipeline.run();
        std::this_thread::sleep_for(20ms);
    }
    CHECK(caller.countInMemory(1) == length);
    caller.pipeline.next().copy(0, caller.memory.data(), {.onGpu = true});
    CHECK(caller.countInMemory(2) == length);
}

TEST_CASE("A copy that cannot be tracked has ended by the time that it fails", "[pipeline][cuda]") {
    contextOn(Cuda::id);
    Caller caller{false, true};
    caller.feedFromHost(1);
    caller.pipeline.run();
    const PipelineOutputs outputs = caller.pipeline.next();
    const std::jthread opener{[gate = std::make_unique<Gate>(caller.stream)]() mutable {
        std::this_thread::sleep_for(50ms);
        gate.reset();
    }};
    const FaultAt fault{0, false};
    CHECK_REFUSED(outputs.copy(0, caller.memory.data(), {.onGpu = true, .stream = caller.stream}), std::runtime_error,
                  "creating an event");
    CHECK(cudaStreamQuery(caller.stream) == cudaSuccess);
}

TEST_CASE("A batch fed from the GPU is read in the order of the caller's stream", "[pipeline][cuda]") {
    contextOn(Cuda::id);
    const bool inputOnGpu = GENERATE(false, true);
    const bool borrow = GENERATE(false, true);
    Caller caller{inputOnGpu, true};
    {
        const Gate gate{caller.stream};
        caller.context.fillBytes(caller.memory.data(), 3, length);
        caller.pipeline.feed("x", {caller.memory.data(), DType::U8, {{length}}},
                             {.from = {.onGpu = true, .stream = caller.stream}, .borrow = borrow});
        if (!(borrow && inputOnGpu)) caller.context.fillBytes(caller.memory.data(), 4, length);
        caller.pipeline.run();
        std::this_thread::sleep_for(20ms);
    }
    CHECK(std::ranges::count(fetch(caller.pipeline)[0].values(), 3) == length);
}

TEST_CASE("A pipeline works on the caller's stream, and the host need not wait for it", "[pipeline][cuda]") {
    contextOn(Cuda::id);
    const CudaExecutionContext lent{Cuda::id};
    Caller caller{false, true, lent.getStream()};
    {
        const Gate gate{lent.getStream()};
        caller.feedFromHost(5);
        caller.pipeline.run();
        const PipelineOutputs outputs = caller.pipeline.next(caller.stream);
        caller.context.copy(caller.memory.data(), outputs[0][0].data, length);
        std::this_thread::sleep_for(20ms);
        CHECK(cudaStreamQuery(caller.stream) == cudaErrorNotReady);
    }
    CHECK(caller.countInMemory(5) == length);
}

TEST_CASE("Samples may lie in separate allocations that are neighbours", "[pipeline][cuda]") {
    const auto context = contextOn(Cuda::id);
    constexpr std::int64_t bytes = 1024;
    std::vector<Buffer> buffers;
    std::vector<void*> samples;
    for (std::uint8_t i = 0; i < 8; ++i) {
        samples.push_back(buffers.emplace_back(context->allocate(bytes)).data());
        context->fillBytes(samples.back(), i, bytes);
    }
    context->synchronize();
    Pipeline pipeline{Caller::graphOf(true, false), {.batchSize = 4}};
    pipeline.feed("x",
                  {std::vector(samples.begin(), samples.begin() + 4), DType::U8, TensorListShape::uniform(4, {bytes})},
                  {.from = {.onGpu = true}});
    pipeline.run();
    pipeline.next().copySamples(0, std::span{samples}.last(4), {.onGpu = true});
    for (int i = 0; i < 4; ++i) {
        std::vector<std::uint8_t> copy(bytes);
        context->download(std::as_writable_bytes(std::span{copy}), samples[4 + i]);
        CHECK(std::ranges::count(copy, i) == bytes);
    }
}
