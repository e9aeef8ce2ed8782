// Living on the caller's streams, and in the caller's captures.

#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <functional>
#include <numeric>
#include <span>
#include <stdexcept>
#include <thread>
#include <vector>

#include "Support/Checks.h"
#include "Support/Files.h"
#include "Support/Gate.h"

import Keel.Test;

using namespace keel;
using namespace keel::test;

namespace {

/// y = relu(x * weight^T) + offsets, with the offsets sent from the host by every launch.
Plan withUpload(const DeviceSpec& target, const std::vector<float>& offsets) {
    Graph graph{target};
    const TensorShape shape{16, std::ssize(offsets) / 16};
    const Operator send = [&](NodeSetup& node) -> Launch {
        return [offsets, scratch = node.scratch(DType::F32, shape),
                out = node.output(DType::F32, shape)](const LaunchContext& at) {
            ReservedScratchpad scratchpad{at.context(), at.memory(scratch)};
            at.context().copy(at[out], scratchpad.toGpu(offsets), offsets.size() * sizeof(float));
        };
    };
    const Value x = graph.input("x", DType::F32, {16, 8});
    graph.output(
        "y", linear(x, "fc", {.features = shape.width(), .bias = false, .residual = graph.add("send", send).front()}));
    return Plan{graph};
}

Request request() {
    return {.prompt = {5, 60, 700}, .maxTokens = 40};
}

std::vector<std::int32_t> loadAndGenerate() {
    CudaExecutionContext context{Cuda::id};
    return Generator{context, sourcePath("Models/keel-tiny"), {.chunk = 16}}.generate(request()).ids;
}

}  // namespace

TEST_CASE("Pinned memory is not handed out again while a gated stream may read it", "[cuda]") {
    contextOn(Cuda::id);
    CudaExecutionContext first{Cuda::id};
    CudaExecutionContext second{Cuda::id};
    second.setScratchPool(first.getScratchPool());
    constexpr std::size_t bytes = 64 << 10;
    std::vector<std::uint8_t> sent(bytes);
    std::iota(sent.begin(), sent.end(), 42);
    std::vector<std::uint8_t> received(bytes);
    struct Delivery {
        std::uint8_t* to;
        const std::uint8_t* from;
    } delivery{received.data(), nullptr};
    // An allocation may wait for the device, and so for the gate.
    first.getScratchPool()->preallocate(MemoryKind::Pinned, 2 * bytes, 50);
    first.getScratchPool()->preallocate(MemoryKind::Device, bytes);
    {
        const Gate gate{first.getStream()};
        std::uint8_t* up = nullptr;
        {
            DynamicScratchpad scratchpad{first};
            up = scratchpad.toPinned(sent);
            auto* const onDevice = scratchpad.allocateGpu<std::uint8_t>(bytes);
            auto* const down = scratchpad.allocatePinned<std::uint8_t>(bytes);
            first.copy(onDevice, up, bytes);
            first.copy(down, onDevice, bytes);
            delivery.from = down;
            const auto deliver = [](void* data) {
                std::memcpy(static_cast<Delivery*>(data)->to, static_cast<Delivery*>(data)->from, bytes);
            };
            REQUIRE(cudaLaunchHostFunc(first.getStream(), deliver, &delivery) == cudaSuccess);
        }
        for (int round = 0; round < 90; ++round) {
            auto* const again =
                DynamicScratchpad{round % 2 == 0 ? first : second}.allocatePinned<std::uint8_t>(2 * bytes);
            REQUIRE((again + 2 * bytes <= up || again >= delivery.from + bytes));
            std::memset(again, 0, 2 * bytes);
            second.synchronize();
        }
        CHECK(cudaStreamQuery(first.getStream()) == cudaErrorNotReady);
    }
    CHECK(received == sent);
}

TEST_CASE("A context on a borrowed stream keeps that stream's order", "[cuda]") {
    const auto lender = contextOn(Cuda::id);
    const bool streamZero = GENERATE(true, false);
    cudaStream_t stream = streamZero ? nullptr : dynamic_cast<CudaExecutionContext&>(*lender).getStream();
    const std::vector<float> offsets(32, 5);
    {
        CudaExecutionContext context{Cuda::id, stream};
        CHECK(context.getStream() == stream);
        Network network{
            context, withUpload(context.getSpec(), offsets), RandomWeights{}, {.replay = GENERATE(true, false)}};
        network.warmUp();
        const auto done = context.makeFence();
        {
            const Gate gate{stream};
            REQUIRE(cudaMemsetAsync(network.view("y").data, 0xff, network.view("y").bytes(), stream) == cudaSuccess);
            network.run();
            done->place();
            CHECK_FALSE(done->isPassed());
        }
        CHECK(network.read<float>("y") == offsets);
    }
    CHECK(cudaStreamSynchronize(stream) == cudaSuccess);
}

TEST_CASE("A captured upload replays the same bytes after other work has used the staging", "[cuda]") {
    contextOn(Cuda::id);
    CudaExecutionContext context{Cuda::id};
    std::vector<float> offsets(16 * 1000);
    std::iota(offsets.begin(), offsets.end(), 1.0F);
    const Plan plan = withUpload(context.getSpec(), offsets);
    const ModelConfig model = ModelConfig::read(sourcePath("Models/keel-tiny"));
    context.reserveScratch(combine(plan.footprint(), Generator::footprint(context.getSpec(), model)).scratch);
    Network network{context, plan, RandomWeights{}, {.replay = GENERATE(true, false)}};

    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    REQUIRE(cudaStreamBeginCapture(context.getStream(), cudaStreamCaptureModeGlobal) == cudaSuccess);
    network.run();
    CHECK_THROWS_AS(network.write("x", std::array<float, 128>{}), std::logic_error);
    CHECK_THROWS_AS(network.read<float>("y"), std::logic_error);
    CHECK_THROWS_AS(DynamicScratchpad{context}, std::logic_error);
    REQUIRE(cudaStreamEndCapture(context.getStream(), &graph) == cudaSuccess);
    REQUIRE(cudaGraphInstantiate(&executable, graph) == cudaSuccess);

    Generator{context, sourcePath("Models/keel-tiny")}.generate({std::vector(300, 9), 2});
    DynamicScratchpad{context}.toGpu(std::vector<float>(offsets.size()));
    REQUIRE(cudaGraphLaunch(executable, context.getStream()) == cudaSuccess);
    CHECK((network.read<float>("y") == offsets));
    context.fillBytes(network.view("y").data, 0, network.view("y").bytes());
    network.run();
    CHECK((network.read<float>("y") == offsets));
    cudaGraphExecDestroy(executable);
    cudaGraphDestroy(graph);
}

TEST_CASE("Loading and generating survive a thread that loads, frees and synchronizes the device", "[cuda]") {
    contextOn(Cuda::id);
    const std::vector<std::int32_t> alone = loadAndGenerate();
    std::atomic<int> wentWrong = 0;
    {
        const std::jthread other{[&](const std::stop_token& stop) {
            for (int round = 0; !stop.stop_requested(); ++round) {
                if (round % 5000 == 0 && loadAndGenerate() != alone) ++wentWrong;
                if (cudaDeviceSynchronize() != cudaSuccess) ++wentWrong;
                if (round % 8 == 0) std::this_thread::sleep_for(std::chrono::microseconds{20});
            }
        }};
        for (int round = 0; round < 20; ++round) CHECK(loadAndGenerate() == alone);
    }
    CHECK(wentWrong == 0);
}

TEST_CASE("A recording that CUDA cancels runs as ordinary launches", "[cuda]") {
    const auto context = contextOn(Cuda::id);
    int launches = 0;
    Graph graph{context->getSpec()};
    graph.output("y", graph
                          .add("interrupted",
                               [&](NodeSetup& node) -> Launch {
                                   return [&, y = node.output(DType::U8, {2})](const LaunchContext& at) {
                                       auto& gpu = dynamic_cast<CudaExecutionContext&>(at.context());
                                       if (launches++ == 0) cudaStreamQuery(gpu.getStream());
                                       at.context().fillBytes(at[y], 7, 2);
                                   };
                               })
                          .front());
    Network network{*context, Plan{graph}};
    network.run();
    CHECK(launches == 2);
    CHECK(network.read<std::uint8_t>("y") == std::vector<std::uint8_t>{7, 7});
}
