// DALI's newer API. The results and the order of the deleters' calls are those of DALI 1.53's own library.

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "Support/Checks.h"
#include "Support/Files.h"
#if KEEL_HAS_CUDA
#include "Support/Gate.h"
#endif

#include "CApi/DaliNewer.h"

using namespace keel;
using namespace keel::test;

namespace {

using Row = std::vector<std::int32_t>;
using Floats = std::vector<float>;

PipelineGraph casting(bool isOnGpu = false) {
    PipelineGraph graph;
    const Edge x = graph.input("x", {DType::I32, 1, "W"}, {{"device", isOnGpu ? "gpu" : "cpu"}});
    graph.output(graph.add("Cast", {x}, {{"name", "cast"}, {"dtype", DType::F32}}));
    return graph;
}

void feedAndRun(daliPipeline_h pipeline, Row row) {
    REQUIRE_DALI(daliPipelineFeedInput(pipeline, "x", listOf(row), nullptr, DALI_FEED_INPUT_NO_COPY, nullptr));
    REQUIRE_DALI(daliPipelineRun(pipeline));
}

daliDeleter_t loggingTo(std::string& log) {
    return {&log, [](void* to) { static_cast<std::string*>(to)->append("context "); },
            [](void* to, void*, const cudaStream_t*) { static_cast<std::string*>(to)->append("buffer "); }};
}

}  // namespace

TEST_CASE("DALI's newer API describes a pipeline, and names each mistake", "[capi][dali]") {
    const std::string bytes = serializePipeline(casting(), {.batchSize = 2, .device = DeviceId::cpu()});
    const daliPipelineParams_t none{};
    Held<daliPipeline_h> pipeline;
    CHECK_DALI(daliPipelineDeserialize(pipeline.slot(), "garbage", 7, &none), DALI_ERROR_INVALID_OPERATION, "pipeline");
    CHECK_DALI(daliPipelineDeserialize(pipeline.slot(), bytes.data(), bytes.size(), nullptr),
               DALI_ERROR_INVALID_ARGUMENT, "'overrides' is null");
    REQUIRE_DALI(daliPipelineDeserialize(pipeline.slot(), bytes.data(), bytes.size(), &none));
    CHECK_DALI(daliPipelineRun(nullptr), DALI_ERROR_INVALID_HANDLE, "null");
    CHECK_DALI(daliPipelineRun(pipeline), DALI_ERROR_INVALID_OPERATION, "not built");
    REQUIRE_DALI(daliPipelineBuild(pipeline));
    CHECK_DALI(daliPipelineBuild(pipeline), DALI_ERROR_INVALID_OPERATION, "already built");

    daliPipelineIODesc_t io{};
    REQUIRE_DALI(daliPipelineGetInputDescByIdx(pipeline, &io, 0));
    CHECK((io.name == std::string{"x"} && io.layout == std::string{"W"} && io.dtype == DALI_INT32 && io.ndim == 1));
    REQUIRE_DALI(daliPipelineGetOutputDesc(pipeline, &io, 0));
    CHECK((io.device == DALI_STORAGE_CPU && io.dtype_present == 0 && io.ndim_present == 0));
    CHECK_DALI(daliPipelineGetOutputDesc(pipeline, &io, 1), DALI_ERROR_OUT_OF_RANGE, "no output 1");
    CHECK_DALI(daliPipelineGetInputDesc(pipeline, &io, "y"), DALI_ERROR_INVALID_KEY, "no input 'y'");

    Row row{1};
    const auto feed = [&](daliTensorList_h list, daliFeedInputFlags_t flags = {}) {
        return daliPipelineFeedInput(pipeline, "x", list, nullptr, flags, nullptr);
    };
    CHECK_DALI(feed(nullptr), DALI_ERROR_INVALID_HANDLE, "null");
    CHECK_DALI(feed(emptyList()), DALI_ERROR_INVALID_ARGUMENT, "the input 'x'");
    CHECK_DALI(feed(listOf(row), DALI_FEED_INPUT_FORCE_COPY | DALI_FEED_INPUT_NO_COPY), DALI_ERROR_INVALID_ARGUMENT,
               "exclude");
    CHECK_DALI(daliPipelineRun(pipeline), DALI_ERROR_INVALID_OPERATION, "feed it first");
    Held<daliPipelineOutputs_h> outputs;
    CHECK_DALI(daliPipelinePopOutputs(pipeline, outputs.slot()), DALI_ERROR_INVALID_OPERATION, "no batch is scheduled");

    feedAndRun(pipeline, {4, 5});
    CHECK(valuesOf(pop(pipeline)) == Floats{4, 5});
    CHECK(daliGetLastError() == DALI_ERROR_INVALID_OPERATION);
    std::thread{[&] { row[0] = daliGetLastError(); }}.join();
    CHECK(row[0] == DALI_SUCCESS);
    daliClearLastError();
    CHECK((daliGetLastError() == DALI_SUCCESS && *daliGetLastErrorMessage() == 0));
}

TEST_CASE("In DALI's newer API an unreadable image fails its own batch, and traces follow the feeds", "[capi][dali]") {
    PipelineGraph graph;
    graph.output(graph.add("decoders__Image", {graph.input("encoded", {DType::U8, 1})}));
    const auto pipeline = built(graph);
    const std::string good = readFile(sourcePath("Tests/Data/Dali/file_reader/data/ant/a.jpg"));
    for (std::string file : {std::string{"no image"}, good}) {
        const List list = emptyList();
        const std::int64_t size = std::ssize(file);
        REQUIRE_DALI(daliTensorListAttachBuffer(list, 1, 1, &size, DALI_UINT8, nullptr, file.data(), nullptr, {}));
        REQUIRE_DALI(daliPipelineFeedInput(pipeline, "encoded", list, file == good ? "good" : "bad", {}, nullptr));
    }
    REQUIRE_DALI(daliPipelinePrefetch(pipeline));

    Held<daliPipelineOutputs_h> outputs;
    CHECK_DALI(daliPipelinePopOutputs(pipeline, outputs.slot()), DALI_ERROR_INVALID_OPERATION, "from 'bad'");
    CHECK(*outputs.slot() == nullptr);
    REQUIRE_DALI(daliPipelinePopOutputs(pipeline, outputs.slot()));
    List image;
    const char* text = nullptr;
    REQUIRE_DALI(daliPipelineOutputsGet(outputs, image.slot(), 0));
    REQUIRE_DALI(daliTensorListGetSourceInfo(image, &text, 0));
    CHECK(text == std::string{"good"});
    REQUIRE_DALI(daliPipelineOutputsGetTrace(outputs, &text, "encoded", "depleted"));
    CHECK(text == std::string{"true"});
    CHECK(daliPipelineOutputsGetTrace(outputs, &text, "encoded", "other") == DALI_NO_DATA);
}

TEMPLATE_TEST_CASE("Outputs of DALI's newer API outlive later batches and their pipeline", "[capi][dali]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const daliExecType_t type = GENERATE(DALI_EXEC_DYNAMIC, DALI_EXEC_SIMPLE);
    std::vector<List> kept;
    {
        daliPipelineParams_t params{};
        DALI_SET_PARAM(params, exec_type, type);
        const auto pipeline = built(casting(TestType::id.type == DeviceType::Cuda), params);
        feedAndRun(pipeline, {0});
        for (int batch = 1; batch <= 9; ++batch) {
            feedAndRun(pipeline, {batch});
            List list = pop(pipeline);
            if (batch % 3 != 0) kept.push_back(std::move(list));
        }
    }
    Floats found;
    for (const List& list : kept) found.push_back(valuesOf(list).at(0));
    CHECK(found == Floats{0, 1, 3, 4, 6, 7});
}

TEST_CASE("A tensor list attaches, copies and is seen as a tensor, and frees what it attached once", "[capi][dali]") {
    Row data{1, 2, 3, 4, 5, 6};
    const std::array<std::int64_t, 2> pairs{2, 2};
    const std::array<std::int64_t, 2> negative{-1, 2};
    const std::array<std::ptrdiff_t, 2> offsets{16, 0};
    std::string log;
    Held<daliTensor_h> tensor;
    {
        const List list = emptyList();
        const auto attach = [&](const std::int64_t* shapes, const char* layout, const std::ptrdiff_t* at) {
            return daliTensorListAttachBuffer(list, 2, 1, shapes, DALI_INT32, layout, data.data(), at, loggingTo(log));
        };
        REQUIRE_DALI(attach(pairs.data(), "W", offsets.data()));
        CHECK_DALI(attach(negative.data(), "W", nullptr), DALI_ERROR_INVALID_ARGUMENT, "-1");
        CHECK_DALI(attach(pairs.data(), "HW", nullptr), DALI_ERROR_INVALID_ARGUMENT, "layout 'HW'");
        CHECK(valuesOf<std::int32_t>(list) == Row{5, 6, 1, 2});
        CHECK_DALI(daliTensorListViewAsTensor(list, tensor.slot()), DALI_ERROR_INVALID_OPERATION, "back to back");
        CHECK(log.empty());

        REQUIRE_DALI(attach(pairs.data(), nullptr, nullptr));
        REQUIRE_DALI(daliTensorListViewAsTensor(list, tensor.slot()));
    }
    CHECK(log == "buffer context ");
    daliTensorDesc_t whole{};
    REQUIRE_DALI(daliTensorGetDesc(tensor, &whole));
    CHECK((whole.ndim == 2 && whole.shape[0] == 2 && whole.layout == std::string{"NW"} && whole.data == data.data()));
    REQUIRE_DALI(daliTensorResize(tensor, 0, nullptr, DALI_FLOAT, nullptr));
    CHECK(log == "buffer context buffer context ");
    REQUIRE_DALI(daliTensorGetDesc(tensor, &whole));
    CHECK((whole.ndim == 0 && whole.layout == nullptr && whole.data != nullptr && whole.data != data.data()));

    const List list = emptyList();
    const std::array<daliTensorDesc_t, 2> samples{
        {{1, pairs.data(), DALI_INT32, "W", &data[2]}, {1, pairs.data(), DALI_INT32, nullptr, data.data()}}};
    CHECK_DALI(daliTensorListAttachSamples(list, 2, 1, DALI_FLOAT, nullptr, samples.data(), nullptr),
               DALI_ERROR_INVALID_ARGUMENT, "sample 0");
    REQUIRE_DALI(daliTensorListAttachSamples(list, 2, -1, DALI_NO_TYPE, nullptr, samples.data(), nullptr));
    CHECK(valuesOf<std::int32_t>(list) == Row{3, 4, 1, 2});
    CHECK_DALI(daliTensorListGetTensorDesc(list, &whole, 2), DALI_ERROR_OUT_OF_RANGE, "no sample 2");
    const std::array<std::int64_t, 2> huge{std::int64_t{1} << 40, std::int64_t{1} << 40};
    CHECK_DALI(daliTensorListResize(list, 1, 2, huge.data(), DALI_INT32, ""), DALI_ERROR_INVALID_ARGUMENT, "elements");
    CHECK(valuesOf<std::int32_t>(list) == Row{3, 4, 1, 2});
}

TEST_CASE("A checkpoint of DALI's newer API resumes the draws, and keeps the caller's data", "[capi][dali]") {
    PipelineGraph graph;
    graph.output(graph.add("random__Uniform"));
    daliPipelineParams_t params{};
    DALI_SET_PARAM(params, enable_checkpointing, 1);
    const auto first = built(graph, params);
    REQUIRE_DALI(daliPipelinePrefetch(first));
    pop(first);
    const daliCheckpointExternalData_t own{{"12:a", 4}, {"\0b", 2}};
    Held<daliCheckpoint_h> saved;
    const char* bytes = nullptr;
    std::size_t size = 0;
    REQUIRE_DALI(daliPipelineGetCheckpoint(first, saved.slot(), &own));
    REQUIRE_DALI(daliPipelineSerializeCheckpoint(first, saved, &bytes, &size));

    const auto second = built(graph, params);
    Held<daliCheckpoint_h> loaded;
    CHECK_DALI(daliPipelineDeserializeCheckpoint(second, loaded.slot(), bytes, size - 1), DALI_ERROR_INVALID_ARGUMENT,
               "checkpoint");
    REQUIRE_DALI(daliPipelineDeserializeCheckpoint(second, loaded.slot(), bytes, size));
    daliCheckpointExternalData_t found{};
    REQUIRE_DALI(daliCheckpointGetExternalData(loaded, &found));
    CHECK(std::string_view{found.pipeline_data.data, found.pipeline_data.size} == "12:a");
    CHECK(std::string_view{found.iterator_data.data, found.iterator_data.size} == std::string_view{"\0b", 2});
    CHECK_DALI(daliPipelineRestoreCheckpoint(built(casting(), params), loaded), DALI_ERROR_INVALID_OPERATION,
               "another pipeline's");
    REQUIRE_DALI(daliPipelineRestoreCheckpoint(second, loaded));
    REQUIRE_DALI(daliPipelineRun(second));
    CHECK(valuesOf(pop(second)) == valuesOf(pop(first)));
}

#if KEEL_HAS_CUDA
TEST_CASE("DALI's newer API feeds from the GPU and copies out in the caller's order", "[capi][dali][cuda]") {
    const auto context = contextOn(Cuda::id);
    cudaStream_t stream = static_cast<CudaExecutionContext&>(*context).getStream();
    const auto pipeline = built(casting(true));
    const List input = emptyList(onGpu);
    const std::int64_t length = 2;
    daliTensorDesc_t sample{};
    cudaEvent_t ready = nullptr;
    REQUIRE_DALI(daliTensorListResize(input, 1, 1, &length, DALI_INT32, "W"));
    REQUIRE_DALI(daliTensorListGetTensorDesc(input, &sample, 0));
    REQUIRE_DALI(daliTensorListSetStream(input, &stream, 1));
    CHECK(daliTensorListGetReadyEvent(input, &ready) == DALI_NO_DATA);
    REQUIRE_DALI(daliTensorListGetOrCreateReadyEvent(input, &ready));
    const Buffer result = context->allocate(length * sizeof(float));

    const auto runWith = [&](std::uint8_t byte) {
        context->fillBytes(sample.data, byte, length * sizeof(std::int32_t));
        REQUIRE(cudaEventRecord(ready, stream) == cudaSuccess);
        REQUIRE_DALI(daliPipelineFeedInput(pipeline, "x", input, nullptr, {}, nullptr));
        REQUIRE_DALI(daliPipelineRun(pipeline));
        REQUIRE_DALI(daliTensorListCopyOut(pop(pipeline, &stream), result.data(), onGpu, nullptr, DALI_COPY_DEFAULT));
    };
    // Allocating and loading kernels wait for the whole GPU, so they must be over before the stream stalls.
    for (int batch = 0; batch < 2; ++batch) {
        runWith(0);
        context->synchronize();
    }
    {
        const Gate gate{stream};
        runWith(0xff);
    }
    CHECK(download(*context, {result.data(), DType::F32, {length}}) == std::vector<double>{-1, -1});
    CHECK(valuesOf<std::int32_t>(input) == Row{-1, -1});

    // An output that is given a stream after its pop keeps its buffers until that stream has run.
    feedAndRun(pipeline, {7});
    auto output = std::make_unique<List>(pop(pipeline));
    REQUIRE_DALI(daliTensorListSetStream(*output, &stream, 0));
    const auto stall = [](void*) { std::this_thread::sleep_for(std::chrono::milliseconds{100}); };
    REQUIRE(cudaLaunchHostFunc(stream, stall, nullptr) == cudaSuccess);
    output.reset();
    CHECK(cudaStreamQuery(stream) == cudaSuccess);
}
#endif
