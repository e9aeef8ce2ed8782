// What can happen to a GPU only once in a process. The hidden case runs in a child.

#include <keel.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "Support/Caps.h"
#include "Support/Checks.h"
#include "Support/Files.h"
#include "Support/Programs.h"

import Keel.Test.Batches;

using namespace keel;
using namespace keel::test;

namespace {

std::filesystem::path model() {
    return sourcePath("Models/keel-tiny");
}

std::vector<std::int32_t> generateWith(Generator& generator) {
    return generator.generate({.prompt = {5, 60, 700}, .maxTokens = 8}).ids;
}

std::vector<std::int32_t> generateOn(DeviceId device) {
    const auto context = makeContext(device);
    Generator generator{*context, model(), {.type = DType::F32}};
    return generateWith(generator);
}

}  // namespace

TEST_CASE("A program that holds a model until it exits ends quietly", "[cuda]") {
    contextOn(Cuda::id);
    for (int round = 0; round < 20; ++round) {
        const Outcome outcome = runProgram("keel-test-exit", {model()});
        CHECK(outcome.status == 0);
        CHECK(outcome.output + outcome.messages == "");
    }
}

TEST_CASE("A program outlives the loss of its GPU", "[cuda]") {
    contextOn(Cuda::id);
    const Outcome outcome = runProgram("keel-tests", {"[lost]"});
    INFO(outcome.output);
    CHECK(outcome.status == 0);
    CHECK(outcome.output.find("All tests passed") != std::string::npos);
    CHECK(outcome.messages == "");
}

TEST_CASE("After an illegal address, every call on the GPU says that it is lost", "[.child][lost]") {
    const std::vector<std::int32_t> expected = generateOn(Cpu::id);
    const auto context = contextOn(Cuda::id);
    const auto culprit = contextOn(Cuda::id);
    Generator replayed{*context, model()};
    Generator direct{*context, model(), {.replay = false}};
    TextEncoder encoder{*culprit, sourcePath("Tests/Data/Models/bert")};
    Graph graph{context->getSpec()};
    graph.output("y", linear(graph.input("x", DType::F32, {300, 64}), "fc", {.features = 64}));
    const auto multiplying = contextOn(Cuda::id);
    Network product{*multiplying, Plan{graph}, RandomWeights{}, {.replay = false}};
    PipelineGraph images;
    const auto [files, labels] =
        images.add<2>("readers__File", {}, {{"file_root", sourcePath("Tests/Data/Dali/file_reader/data").string()}});
    images.output(images.add("decoders__Image", {files}, {{"device", "mixed"}}));
    Pipeline pipeline{images, {.batchSize = 2, .threads = 2, .device = Cuda::id}};
    const Buffer buffer = context->allocate(4);
    const auto fence = context->makeFence();

    detail::internalsOf(*culprit).convert(
        {.from = nullptr, .rows = 1, .columns = 1, .to = buffer.data(), .toType = DType::F16});
    CHECK_REFUSED(culprit->synchronize(), FatalDeviceError, "cudaErrorIllegalAddress");

#define CHECK_LOST(call) CHECK_REFUSED(call, FatalDeviceError, "until the process restarts")
    {
        const Caps caps;
        CHECK_LOST(context->synchronize());
        CHECK_LOST(context->allocate(1));
        CHECK_LOST(context->fillUniform({buffer.data(), DType::F32, {1}}, 0, 1));
        CHECK_LOST(fence->place());
        CHECK_LOST(DynamicScratchpad{*context}.toGpu(expected));
        CHECK_LOST(product.run());
        for (int round = 0; round < 2; ++round) {
            CHECK_LOST(generateWith(replayed));
            CHECK_LOST(generateWith(direct));
        }
        CHECK_LOST(encoder.embed(std::vector<std::string>{"a boat"}));
        CHECK_LOST((Generator{*context, model()}));
        CHECK_LOST(makeContext(Cuda::id));
        CHECK_LOST(makeBestContext());
        KeelModel* loaded = nullptr;
        CHECK(keelModelLoad(model().c_str(), nullptr, nullptr, &loaded) == KEEL_DEVICE_LOST);
    }
    CHECK_LOST((pipeline.prefetch(), fetch(pipeline)));
    CHECK(generateOn(Cpu::id) == expected);
}
