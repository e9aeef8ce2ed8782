// Both C APIs on the caller's streams.

#include <cuda_runtime_api.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "CApi/Handles.h"
#include "Support/Gate.h"

#include "CApi/Dali.h"

using namespace keel;
using namespace keel::test;

namespace {

constexpr std::int64_t length = 1 << 16;
constexpr std::size_t bytes = length * sizeof(float);

/// The caller's stream, with a row of memory on the GPU.
struct Caller {
    std::unique_ptr<IExecutionContext> context = contextOn(Cuda::id);
    cudaStream_t stream = static_cast<CudaExecutionContext&>(*context).getStream();
    Buffer row = context->allocate(bytes);

    bool holds(double value) const {
        return download(*context, {row.data(), DType::F32, {length}}) == std::vector<double>(length, value);
    }
};

/// `run` schedules a batch of one value, `fetch` waits for it, and `copyAndRelease` enqueues its copy to the row.
void checkStalledCopy(const Caller& caller, const std::function<void(int)>& run, const std::function<void()>& fetch,
                      const std::function<void()>& copyAndRelease) {
    // Allocating and loading kernels wait for the whole GPU, so they must be over before a stream stalls.
    for (const int value : {0, 0, 1}) {
        run(value);
        fetch();
        if (value == 0) copyAndRelease();
    }
    caller.context->synchronize();
    {
        const Gate gate{caller.stream};
        copyAndRelease();
        run(2);
        std::this_thread::sleep_for(std::chrono::milliseconds{100});  // Time for a wrong overwrite to happen.
    }
    CHECK(caller.holds(1));
    fetch();
    copyAndRelease();
    CHECK(caller.holds(2));
}

}  // namespace

TEST_CASE("The next batch does not overwrite what a stalled stream has yet to copy, in keel.h", "[capi][cuda]") {
    const Caller caller;
    PipelineHandle pipeline;
    OutputsHandle outputs;
    makeCast(pipeline, {.size = sizeof(KeelPipelineOptions), .depth = 1}, KEEL_GPU);
    const KeelStream waiter = GENERATE(false, true) ? caller.stream : nullptr;
    checkStalledCopy(
        caller,
        [&](int value) {
            const std::vector<std::int32_t> data(length, value);
            const std::vector lengths{length};
            const KeelBatch batch = rowsOf(data.data(), lengths);
            REQUIRE_OK(keelPipelineFeed(pipeline, "x", &batch, nullptr));
            REQUIRE_OK(keelPipelineRun(pipeline));
        },
        [&] { REQUIRE_OK(keelPipelineNext(pipeline, waiter, outputs.reset())); },
        [&] {
            REQUIRE_OK(keelOutputsCopy(outputs, 0, caller.row.data(), bytes, KEEL_GPU, caller.stream));
            outputs.reset();
        });
}

TEST_CASE("The next batch does not overwrite what a stalled stream has yet to copy, in DALI's API", "[capi][cuda]") {
    const Caller caller;
    DaliPipeline pipeline{castPipeline({}, true), {.device = 0, .depth = 1}};
    checkStalledCopy(
        caller,
        [&](int value) {
            pipeline.feed("x", rowOf(std::vector<double>(length, value)));
            daliRun(pipeline);
        },
        [&] { daliShareOutput(pipeline); },
        [&] {
            daliOutputCopy(pipeline, caller.row.data(), 0, GPU, caller.stream, DALI_ext_default);
            daliOutputRelease(pipeline);
        });
}

TEST_CASE("A feed from the GPU follows the caller's stream, in keel.h", "[capi][cuda]") {
    const Caller caller;
    PipelineHandle pipeline;
    OutputsHandle outputs;
    makeCast(pipeline, {.size = sizeof(KeelPipelineOptions), .device = "cuda:0"}, KEEL_GPU);
    const std::vector lengths{length};
    KeelBatch batch = rowsOf(caller.row.data(), lengths);
    batch.type = KEEL_UINT8;
    batch.place = KEEL_GPU;
    const KeelFeedOptions options{.size = sizeof options, .stream = caller.stream};
    caller.context->fillBytes(caller.row.data(), 7, bytes);
    REQUIRE_OK(keelPipelineFeed(pipeline, "x", &batch, &options));
    caller.context->fillBytes(caller.row.data(), 0, bytes);
    REQUIRE_OK(keelPipelineRun(pipeline));
    REQUIRE_OK(keelPipelineNext(pipeline, nullptr, outputs.reset()));
    REQUIRE_OK(keelOutputsGet(outputs, 0, &batch));
    CHECK(batch.place == KEEL_GPU);
    REQUIRE_OK(keelOutputsCopy(outputs, 0, caller.row.data(), bytes, KEEL_GPU, caller.stream));
    CHECK(caller.holds(7));
}

TEST_CASE("A network's copies are in order with the caller's stream, and do not wait", "[capi][cuda]") {
    const Caller caller;
    Handle<KeelNetworkGraph, keelNetworkGraphDestroy> graph;
    KeelValue value = 0;
    REQUIRE_OK(keelNetworkGraphCreate("cuda:0", 0, graph.reset()));
    REQUIRE_OK(keelNetworkGraphAddInput(graph, "x", KEEL_INT32, &length, 1, &value));
    REQUIRE_OK(keelNetworkGraphAddOperation(graph, "cast", nullptr, &value, 1, R"({"dtype": "fp32"})", &value, 1));
    REQUIRE_OK(keelNetworkGraphAddOutput(graph, "y", value));
    Handle<KeelNetwork, keelNetworkDestroy> network;
    REQUIRE_OK(keelNetworkLoad(graph, nullptr, network.reset()));

    const auto enqueue = [&](std::uint8_t fill) {
        caller.context->fillBytes(caller.row.data(), fill, bytes);
        REQUIRE_OK(keelNetworkWriteFromDevice(network, "x", caller.row.data(), bytes, caller.stream));
        caller.context->fillBytes(caller.row.data(), 0, bytes);
        REQUIRE_OK(keelNetworkRun(network));
        REQUIRE_OK(keelNetworkReadToDevice(network, "y", caller.row.data(), bytes, caller.stream));
    };
    // Loading kernels and recording the graph must be over before a stream stalls.
    for (int round = 0; round < 2; ++round) enqueue(0);
    CHECK(caller.holds(0));
    {
        const Gate gate{caller.stream};
        enqueue(0xFF);
    }
    CHECK(caller.holds(-1));
}

TEST_CASE("A feed from the GPU follows the caller's stream, in DALI's API", "[capi][cuda]") {
    const Caller caller;
    // With no device given or stored, it takes the current one.
    DaliPipeline pipeline{castPipeline({{"device", GENERATE("cpu", "gpu")}}, true), {.batchSize = 1, .device = -1}};
    CHECK(daliGetOperatorBackend(pipeline, "cast") == DALI_BACKEND_GPU);
    CHECK(daliGetOutputDevice(pipeline, 0) == GPU);
    void* row = caller.row.data();
    caller.context->fillBytes(row, 0xFF, bytes);
    daliSetExternalInputTensorsAsync(pipeline, "x", GPU, &row, DALI_INT32, &length, 1, "W", caller.stream, 0);
    caller.context->fillBytes(row, 0, bytes);
    CHECK(pipeline.runAndRead().values() == std::vector<double>(length, -1));
    daliOutputCopySamples(pipeline, &row, 0, GPU, caller.stream, DALI_use_copy_kernel);
    CHECK(caller.holds(-1));
}
