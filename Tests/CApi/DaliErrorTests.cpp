// Each mistake throws at the call that made it.

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "Support/Checks.h"
#include "Support/Files.h"

#include "CApi/Dali.h"

using namespace keel;
using namespace keel::test;

namespace {

using Error = std::runtime_error;
using Values = std::vector<double>;

}  // namespace

TEST_CASE("DALI's creation refuses bad bytes and settings", "[capi][dali]") {
    const std::string bytes = castPipeline();
    CHECK_REFUSED(DaliPipeline{"garbage"}, Error, "daliCreatePipeline3: ");
    CHECK_REFUSED((DaliPipeline{bytes, {.batchSize = 0}}), Error, "batch size");
    CHECK_REFUSED((DaliPipeline{bytes, {.threads = 0}}), Error, "one thread or more");
    CHECK_REFUSED((DaliPipeline{bytes, {.depth = -1}}), Error, "depth");
    CHECK_REFUSED((DaliPipeline{castPipeline({}, true), {.device = 9999}}), Error, "GPU");
    if (!listDevices().whyNoGpu.empty()) CHECK_REFUSED(DaliPipeline{castPipeline({}, true)}, Error, "needs a GPU");

    daliPipelineHandle handle = nullptr;
    CHECK_REFUSED(daliDeserializeDefault(&handle, bytes.data(), -1), Error, "length");
    CHECK_REFUSED(daliDeserializeDefault(&handle, nullptr, 5), Error, "'bytes' is null");
    CHECK_REFUSED(daliDeserializeDefault(nullptr, bytes.data(), static_cast<int>(bytes.size())), Error, "null");
}

TEST_CASE("A handle of DALI's is refused once it is deleted, even with work in flight", "[capi][dali]") {
    const std::string bytes = castPipeline();
    daliPipelineHandle handle = nullptr;
    CHECK_REFUSED(daliRun(&handle), Error, "never created");
    daliDeserializeDefault(&handle, bytes.data(), static_cast<int>(bytes.size()));
    const std::vector<std::int32_t> data(1 << 20);
    const std::array<std::int64_t, 2> shapes{1 << 19, 1 << 19};
    for (int i = 0; i < 2; ++i)
        daliSetExternalInput(&handle, "x", CPU, data.data(), DALI_INT32, shapes.data(), 1, "", 0);
    daliPrefetch(&handle);
    daliDeletePipeline(&handle);

    DaliPipeline successor{bytes};
    CHECK_REFUSED(daliDeletePipeline(&handle), Error, "deleted");
    CHECK_REFUSED(daliGetNumOutput(&handle), Error, "deleted");
    CHECK_REFUSED(daliRun(nullptr), Error, "null");
    CHECK_NOTHROW(daliDeletePipeline(nullptr));
    CHECK(daliGetNumOutput(successor) == 1);
}

TEST_CASE("A bad feed through DALI's API throws, and queues nothing", "[capi][dali]") {
    DaliPipeline pipeline{castPipeline()};
    const std::array<std::int32_t, 2> data{};
    const std::array<std::int64_t, 2> ones{1, 1};
    const std::array<std::int64_t, 2> negative{1, -1};
    const auto feed = [&](const char* name, const void* from, dali_data_type_t type, const std::int64_t* shapes,
                          int rank) {
        daliSetExternalInput(pipeline, name, CPU, from, type, shapes, rank, nullptr, 0);
    };

    CHECK_REFUSED(feed("y", data.data(), DALI_INT32, ones.data(), 1), Error, "no input 'y'");
    CHECK_REFUSED(feed(nullptr, data.data(), DALI_INT32, ones.data(), 1), Error, "'name' is null");
    CHECK_REFUSED(feed("x", nullptr, DALI_INT32, ones.data(), 1), Error, "'data' is null");
    CHECK_REFUSED(feed("x", data.data(), DALI_STRING, ones.data(), 1), Error, "12 is not a type");
    CHECK_REFUSED(feed("x", data.data(), DALI_INT32, nullptr, 1), Error, "'shapes' is null");
    CHECK_REFUSED(feed("x", data.data(), DALI_INT32, negative.data(), 1), Error, "-1");
    CHECK_REFUSED(feed("x", data.data(), DALI_INT32, ones.data(), -1), Error, "rank from 0 to 8, found -1");
    CHECK_REFUSED(pipeline.feed("x", rowOf({1}, DType::U8)), Error, "type int32, found uint8");
    CHECK_REFUSED(pipeline.feed("x", HostBatch::of(DType::I32, {{1, 1}}, {1})), Error, "rank 1, found 2");
    CHECK_REFUSED(pipeline.feed("x", HostBatch::of(DType::I32, {{1}}, {1}, "C")), Error, "layout W, found C");
    CHECK_REFUSED(pipeline.feed("x", HostBatch::of(DType::I32, {{1}, {1}, {1}}, {1, 2, 3})), Error, "1 to 2 samples");
    CHECK_REFUSED(pipeline.feed("x", rowOf({1}), DALI_ext_force_copy | DALI_ext_force_no_copy), Error, "exclude");
    CHECK_REFUSED(daliSetExternalInputBatchSize(pipeline, "x", 0), Error, "found 0");
    CHECK_REFUSED(daliSetExternalInputBatchSize(pipeline, "y", 1), Error, "no input 'y'");
    CHECK_REFUSED(daliSetExternalInputDataId(pipeline, "y", "id"), Error, "no input 'y'");

    CHECK_REFUSED(daliRun(pipeline), Error, "daliRun: the input 'x' has 0 batches queued");
    pipeline.feed("x", rowOf({5}));
    CHECK_REFUSED(daliPrefetch(pipeline), Error, "needs 2");
    CHECK_REFUSED(daliOutput(pipeline), Error, "no batch is scheduled");
    CHECK_REFUSED(daliShareOutput(pipeline), Error, "no batch is scheduled");
    CHECK(pipeline.runAndRead().values() == Values{5});
}

TEST_CASE("Feeds of different sizes fail DALI's run, and the other batches are kept", "[capi][dali]") {
    PipelineGraph graph;
    graph.output(graph.input("x"));
    graph.output(graph.input("y"));
    DaliPipeline pipeline{serializePipeline(graph, {.batchSize = 2})};
    for (const double value : {1, 2, 3}) {
        pipeline.feed("x", rowOf({value}));
        pipeline.feed("y", value == 2 ? HostBatch::of(DType::I32, {{1}, {1}}, {0, 0}) : rowOf({0}));
    }
    CHECK_REFUSED(daliPrefetch(pipeline), Error, "was fed 1 samples and 'y' 2");
    daliOutput(pipeline);
    CHECK(pipeline.read().values() == Values{1});
    CHECK_REFUSED(daliOutput(pipeline), Error, "no batch is scheduled");
    CHECK(pipeline.runAndRead().values() == Values{3});
}

TEST_CASE("An operator's failure loses one batch of DALI's, and names its data", "[capi][dali]") {
    PipelineGraph graph;
    graph.output(graph.add("Crop", {graph.input("x")}, {{"crop", {1, 2}}}));
    DaliPipeline pipeline{serializePipeline(graph, {}), {.flags = GENERATE(DALI_EXEC_SIMPLE, DALI_EXEC_DYNAMIC)}};
    daliSetExternalInputDataId(pipeline, "x", "narrow");
    pipeline.feed("x", HostBatch::of(DType::U8, {{1, 1, 1}}, {1}, "HWC"));
    pipeline.feed("x", HostBatch::of(DType::U8, {{1, 2, 1}}, {1, 2}, "HWC"));
    daliPrefetch(pipeline);
    CHECK_REFUSED(daliOutput(pipeline), Error, "sample 0 from 'narrow'");
    CHECK_REFUSED(daliNumTensors(pipeline, 0), Error, "no current batch");
    daliOutput(pipeline);
    CHECK(pipeline.read().values() == Values{1, 2});
}

TEST_CASE("A lack of memory keeps its type through DALI's API", "[capi][dali]") {
    PipelineGraph graph;
    graph.output(graph.add("Constant", {}, {{"idata", 1}, {"shape", std::int64_t{1} << 55}}));
    DaliPipeline pipeline{serializePipeline(graph, {})};
    CHECK_REFUSED(pipeline.runAndRead(), OutOfMemory, "(Constant): out of host memory");
}

TEST_CASE("DALI's queries refuse what is out of range", "[capi][dali]") {
    DaliPipeline pipeline{castPipeline()};
    CHECK_REFUSED(daliTypeAt(pipeline, 0), Error, "no current batch");
    pipeline.feed("x", rowOf({1}));
    pipeline.runAndRead();

    float to = 0;
    const int index = GENERATE(-1, 1);
    CHECK_REFUSED(daliTensorSize(pipeline, index), Error, "there is no output " + std::to_string(index));
    CHECK_REFUSED(daliShapeAt(pipeline, index), Error, "no output");
    CHECK_REFUSED(daliShapeAtSample(pipeline, 0, index), Error, "no sample");
    CHECK_REFUSED(daliOutputCopy(pipeline, &to, index, CPU, nullptr, 0), Error, "no output");
    CHECK_REFUSED(daliGetOutputName(pipeline, index), Error, "no output");
    CHECK_REFUSED(daliGetExternalInputName(pipeline, index), Error, "no input");
    CHECK_REFUSED(daliOutputCopy(pipeline, nullptr, 0, CPU, nullptr, 0), Error, "null");
    CHECK_REFUSED(daliOutputCopySamples(pipeline, nullptr, 0, CPU, nullptr, 0), Error, "null");
    CHECK_REFUSED(daliGetExternalInputType(pipeline, "cast"), Error, "no input 'cast'");
    CHECK_REFUSED(daliGetOperatorBackend(pipeline, "y"), Error, "no operator 'y'");
    CHECK_REFUSED(daliInputFeedCount(pipeline, "y"), Error, "no operator 'y'");
    daliReaderMetadata metadata{};
    CHECK_REFUSED(daliGetReaderMetadata(pipeline, "cast", &metadata), Error, "no reader 'cast'");
}
