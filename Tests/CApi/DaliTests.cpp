// DALI's functions for creating, feeding and fetching, on the host.

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "Support/Checks.h"
#include "Support/Files.h"

#include "CApi/Dali.h"

using namespace keel;
using namespace keel::test;

namespace {

using Values = std::vector<double>;
using Extents = std::vector<std::int64_t>;

Extents take(std::int64_t* shape, std::size_t count) {
    Extents extents(shape, shape + count);
    daliFree(shape);
    return extents;
}

std::string traceOf(DaliPipeline& pipeline, const char* trace) {
    const char* const text = daliGetOperatorTrace(pipeline, "x", trace);
    CHECK(daliHasOperatorTrace(pipeline, "x", trace) == (text != nullptr));
    return text != nullptr ? text : "absent";
}

}  // namespace

TEST_CASE("Each of DALI's ways to create a pipeline overrides what is stored", "[capi][dali]") {
    const std::string bytes = readFile(sourcePath("Tests/Data/Dali/source_cast/pipeline.pb"));
    const int length = static_cast<int>(bytes.size());
    daliPipelineHandle handle = nullptr;
    const auto checkAndDelete = [&](int batchSize, int feeds) {
        CHECK(daliGetMaxBatchSize(&handle) == batchSize);
        CHECK(daliInputFeedCount(&handle, "images") == feeds);
        daliDeletePipeline(&handle);
    };
    daliDeserializeDefault(&handle, bytes.data(), length);
    checkAndDelete(3, 2);
    daliCreatePipeline(&handle, bytes.data(), length, -1, -1, -1, 0, 4, 0, 0, 0);
    checkAndDelete(3, 4);
    daliCreatePipeline(&handle, bytes.data(), length, 7, 1, cpuOnly, 1, 0, 3, 2, 0);
    checkAndDelete(7, 5);
    daliCreatePipeline2(&handle, bytes.data(), length, 1, 1, -1, 0, 1, 0, 1, 9, 9, 0);
    checkAndDelete(1, 1);
    daliCreatePipeline3(&handle, bytes.data(), length, -2, -5, -2, DALI_EXEC_SIMPLE, 4, 9, 9, 0);
    checkAndDelete(3, 4);

    const std::string forGpu = readFile(sourcePath("Tests/Data/Dali/source_cast/pipeline_gpu.pb"));
    CHECK(daliIsDeserializable(forGpu.data(), static_cast<int>(forGpu.size())) == 0);
    CHECK(daliIsDeserializable("garbage", 7) == 1);
    CHECK(daliIsDeserializable(nullptr, 0) == 1);
}

TEST_CASE("DALI's API gives a pipeline's declarations before it has run", "[capi][dali]") {
    PipelineGraph graph;
    const Edge plain = graph.input("plain");
    graph.output(graph.input("images", {DType::U8, 3, "HWC"}), {DType::U8, 3});
    graph.output(plain);
    DaliPipeline pipeline{serializePipeline(graph, {})};

    CHECK(daliGetExternalInputName(pipeline, 0) == std::string{"images"});
    CHECK(daliGetExternalInputName(pipeline, 1) == std::string{"plain"});
    CHECK(daliGetExternalInputType(pipeline, "images") == DALI_UINT8);
    CHECK(daliGetExternalInputType(pipeline, "plain") == DALI_NO_TYPE);
    CHECK(daliGetExternalInputNdim(pipeline, "plain") == -1);
    CHECK(daliGetExternalInputLayout(pipeline, "plain") == std::string{});
    CHECK(daliGetOutputName(pipeline, 1) == std::string{"plain"});
    CHECK(daliGetOutputDevice(pipeline, 1) == CPU);
    CHECK(daliGetDeclaredOutputDtype(pipeline, 0) == DALI_UINT8);
    CHECK(daliGetDeclaredOutputNdim(pipeline, 0) == 3);
    CHECK(daliGetDeclaredOutputDtype(pipeline, 1) == DALI_NO_TYPE);
    CHECK(daliGetDeclaredOutputNdim(pipeline, 1) == static_cast<std::size_t>(-1));
    CHECK(daliGetOperatorBackend(pipeline, "plain") == DALI_BACKEND_CPU);
}

TEST_CASE("DALI's feeds and copies agree, and on the host they ignore the stream", "[capi][dali]") {
    int notAStream = 0;
    const auto stream = reinterpret_cast<cudaStream_t>(&notAStream);
    const std::array<std::int32_t, 3> data{1, 2, 3};
    const std::array<const void*, 2> samples{&data[2], data.data()};
    const std::array<std::int64_t, 2> shapes{1, 2};

    DaliPipeline pipeline{castPipeline()};
    daliSetExternalInput(pipeline, "x", CPU, data.data(), DALI_INT32, shapes.data(), 1, nullptr, 0);
    daliSetExternalInputAsync(pipeline, "x", CPU, data.data(), DALI_INT32, shapes.data(), 1, "W", stream,
                              DALI_ext_pinned | DALI_use_copy_kernel | DALI_ext_force_sync);
    daliSetExternalInputTensors(pipeline, "x", CPU, samples.data(), DALI_INT32, shapes.data(), 1, "", 0);
    daliSetExternalInputTensorsAsync(pipeline, "x", CPU, samples.data(), DALI_INT32, shapes.data(), 1, "W", stream, 0);
    for (const Values& wanted : {Values{1, 2, 3}, {1, 2, 3}, {3, 1, 2}, {3, 1, 2}}) {
        CHECK(pipeline.runAndRead() == HostBatch::of(DType::F32, {{1}, {2}}, wanted));
    }
    CHECK(daliOutputHasUniformShape(pipeline, 0) == 0);
    CHECK(daliNumElements(pipeline, 0) == 3);
    CHECK(take(daliShapeAt(pipeline, 0), 3) == Extents{2, 1, 0});
    CHECK(take(daliShapeAtSample(pipeline, 0, 1), 2) == Extents{2, 0});

    std::array<float, 11> to{};
    std::array<void*, 2> onlySecond{nullptr, &to[9]};
    daliOutputCopy(pipeline, &to[0], 0, CPU, stream, DALI_ext_default);
    daliCopyTensorNTo(pipeline, &to[3], 0, CPU, stream, 0);
    daliCopyTensorListNTo(pipeline, &to[6], 0, CPU, stream, 1);
    daliOutputCopySamples(pipeline, onlySecond.data(), 0, CPU, stream, DALI_ext_default);
    CHECK(to == std::array<float, 11>{3, 1, 2, 3, 1, 2, 3, 1, 2, 1, 2});
}

TEST_CASE("A batch size for DALI's input holds for one feed, which may be of scalars", "[capi][dali]") {
    PipelineGraph graph;
    graph.output(graph.input("x"));
    DaliPipeline pipeline{serializePipeline(graph, {.batchSize = 3})};
    const std::array<std::int32_t, 3> data{7, 8, 9};
    daliSetExternalInputBatchSize(pipeline, "x", 1);
    for (const Values& wanted : {Values{7}, {7, 8, 9}}) {
        daliSetExternalInput(pipeline, "x", CPU, data.data(), DALI_INT32, nullptr, 0, nullptr, 0);
        CHECK(pipeline.runAndRead().values() == wanted);
    }
    CHECK(daliOutputHasUniformShape(pipeline, 0) == 1);
    CHECK(take(daliShapeAt(pipeline, 0), 2) == Extents{3, 0});
}

TEST_CASE("DALI's flags override whether an input copies", "[capi][dali]") {
    const bool noCopy = GENERATE(false, true);
    const unsigned flags = GENERATE(DALI_ext_default, DALI_ext_force_copy, DALI_ext_force_no_copy);
    DaliPipeline pipeline{castPipeline({{"no_copy", noCopy}})};
    HostBatch batch = rowOf({1});
    pipeline.feed("x", batch, flags);
    *batch.view()[0].as<std::int32_t>() = 2;
    const bool borrows = flags == DALI_ext_default ? noCopy : flags == DALI_ext_force_no_copy;
    CHECK(pipeline.runAndRead().values() == Values{borrows ? 2.0 : 1.0});
}

TEST_CASE("Each of DALI's prefetches fills the queues", "[capi][dali]") {
    using Prefetch = void (*)(daliPipelineHandle*);
    const auto prefetch = GENERATE(
        as<Prefetch>{}, daliPrefetch, +[](daliPipelineHandle* handle) { daliPrefetchUniform(handle, 9); },
        +[](daliPipelineHandle* handle) { daliPrefetchSeparate(handle, 9, 9); });
    const auto flags = GENERATE(DALI_EXEC_SIMPLE, DALI_EXEC_ASYNC_PIPELINED | DALI_EXEC_IS_SEPARATED);
    DaliPipeline pipeline{castPipeline(), {.flags = flags}};
    const int feeds = daliInputFeedCount(pipeline, "x");
    for (int i = 0; i < feeds; ++i) pipeline.feed("x", rowOf({1.0 * i}));
    prefetch(pipeline);
    for (int i = 0; i < feeds; ++i) {
        daliOutput(pipeline);
        CHECK(pipeline.read().values() == Values{1.0 * i});
    }
    CHECK_REFUSED(daliOutput(pipeline), std::runtime_error, "no batch is scheduled");
}

TEST_CASE("DALI's shared outputs never hold up the next batch", "[capi][dali]") {
    const int depth = GENERATE(1, 2);
    DaliPipeline pipeline{castPipeline(), {.flags = GENERATE(DALI_EXEC_SIMPLE, DALI_EXEC_DYNAMIC), .depth = depth}};
    daliOutputRelease(pipeline);
    const auto share = [&](double value) {
        pipeline.feed("x", rowOf({value}));
        daliRun(pipeline);
        daliShareOutput(pipeline);
    };
    for (const double value : {1, 2, 3}) share(value);

    // Releases end the older shares first.
    daliOutputRelease(pipeline);
    daliOutputRelease(pipeline);
    CHECK(pipeline.read().values() == Values{3});
    daliOutputRelease(pipeline);
    CHECK(daliNumElements(pipeline, 0) == 1);
    CHECK_REFUSED(pipeline.read(), std::runtime_error, "have been released");

    share(4);
    pipeline.feed("x", rowOf({5}));
    CHECK(pipeline.runAndRead().values() == Values{5});
}

TEST_CASE("DALI's traces say what was left when a batch was scheduled", "[capi][dali]") {
    DaliPipeline pipeline{castPipeline()};
    pipeline.feed("x", rowOf({1}));
    daliSetExternalInputDataId(pipeline, "x", "second");
    pipeline.feed("x", rowOf({2}));
    pipeline.feed("x", rowOf({3}));
    daliPrefetch(pipeline);
    daliRun(pipeline);
    pipeline.feed("x", rowOf({4}));
    for (const std::string wanted : {"false second", "false absent", "true absent"}) {
        daliOutput(pipeline);
        CHECK(traceOf(pipeline, "depleted") + " " + traceOf(pipeline, "next_output_data_id") == wanted);
    }
    CHECK(daliHasOperatorTrace(pipeline, "unknown", "depleted") == 0);

    DaliPipeline repeating{castPipeline({{"repeat_last", true}})};
    repeating.feed("x", rowOf({1}));
    repeating.runAndRead();
    CHECK(repeating.runAndRead().values() == Values{1});
    CHECK(traceOf(repeating, "depleted") == "false");
}

TEST_CASE("Another thread may feed a blocking input through DALI's API", "[capi][dali]") {
    DaliPipeline pipeline{castPipeline({{"blocking", true}}), {.flags = GENERATE(DALI_EXEC_SIMPLE, DALI_EXEC_DYNAMIC)}};
    constexpr int batches = 50;
    const std::jthread feeder{[&] {
        for (int i = 0; i < batches; ++i) pipeline.feed("x", rowOf({1.0 * i}));
    }};
    for (int i = 0; i < batches; ++i) CHECK(pipeline.runAndRead().values() == Values{1.0 * i});
}
