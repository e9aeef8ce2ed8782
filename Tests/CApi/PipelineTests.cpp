// Pipelines through keel.h, with nothing else of Keel's.

#include <array>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "CApi/Handles.h"
#include "Support/Files.h"

using namespace keel::test;

namespace {

using Extents = std::vector<std::int64_t>;

template <class T>
std::vector<T> copyOf(const KeelOutputs* outputs, std::size_t index = 0) {
    KeelBatch batch = KEEL_INIT(KeelBatch);
    REQUIRE_OK(keelOutputsGet(outputs, index, &batch));
    std::vector<T> values(batch.bytes / sizeof(T));
    REQUIRE_OK(keelOutputsCopy(outputs, index, values.data(), batch.bytes, KEEL_HOST, nullptr));
    return values;
}

void runInto(KeelPipeline* pipeline, OutputsHandle& outputs) {
    REQUIRE_OK(keelPipelineRun(pipeline));
    REQUIRE_OK(keelPipelineNext(pipeline, nullptr, outputs.reset()));
}

void makeReader(PipelineHandle& pipeline) {
    const std::string folder = sourcePath("Tests/Data/Dali/file_reader/data");
    const char* const root = folder.c_str();
    const std::int64_t yes = 1;
    GraphHandle graph;
    REQUIRE_OK(keelGraphCreate(graph.reset()));
    REQUIRE_OK(keelGraphAddOperator(graph, "files", "readers__File", nullptr, nullptr, 0, 2));
    REQUIRE_OK(keelGraphSetTexts(graph, "files", "file_root", &root, 1));
    REQUIRE_OK(keelGraphSetIntegers(graph, "files", "random_shuffle", &yes, 1));
    REQUIRE_OK(keelGraphAddOutput(graph, "files[0]", KEEL_HOST));
    REQUIRE_OK(keelPipelineCreate(graph, nullptr, pipeline.reset()));
}

}  // namespace

TEST_CASE("keel.h feeds ragged batches, and gives them with explicit ranks", "[capi]") {
    KeelPipelineOptions options = KEEL_INIT(KeelPipelineOptions);
    options.mode = GENERATE(KEEL_ASYNC, KEEL_SYNC);
    PipelineHandle pipeline;
    makeCast(pipeline, options);

    std::array<std::int32_t, 3> data{1, 2, 3};
    const Extents withEmpty{0, 3};
    const KeelBatch contiguous = rowsOf(data.data(), withEmpty);
    REQUIRE_OK(keelPipelineFeed(pipeline, "x", &contiguous, nullptr));
    const Extents lengths{1, 2};
    const std::array<const void*, 2> addresses{&data[2], data.data()};
    KeelBatch scattered = rowsOf(nullptr, lengths);
    scattered.sampleData = addresses.data();
    scattered.layout = "W";
    const KeelFeedOptions borrowing{.size = sizeof borrowing, .ownership = KEEL_BORROW, .origin = "second"};
    REQUIRE_OK(keelPipelineFeed(pipeline, "x", &scattered, &borrowing));
    data[0] = 9;
    REQUIRE_OK(keelPipelinePrefetch(pipeline));

    OutputsHandle first;
    OutputsHandle second;
    REQUIRE_OK(keelPipelineNext(pipeline, nullptr, first.reset()));
    REQUIRE_OK(keelPipelineNext(pipeline, nullptr, second.reset()));
    pipeline.reset();

    KeelBatch found = KEEL_INIT(KeelBatch);
    REQUIRE_OK(keelOutputsGet(first, 0, &found));
    CHECK(found.type == KEEL_FP32);
    CHECK(found.place == KEEL_HOST);
    CHECK(found.rank == 1);
    CHECK(Extents(found.shapes, found.shapes + found.samples) == withEmpty);
    CHECK(static_cast<const float*>(found.data)[2] == 3);
    CHECK(copyOf<float>(first) == std::vector<float>{1, 2, 3});

    REQUIRE_OK(keelOutputsGet(second, 0, &found));
    CHECK(found.layout == std::string{"W"});
    CHECK(*static_cast<const float*>(found.sampleData[1]) == 9);
    std::array<float, 2> row{};
    const std::array<void*, 2> onlySecond{nullptr, row.data()};
    REQUIRE_OK(keelOutputsCopySamples(second, 0, onlySecond.data(), 2, KEEL_HOST, nullptr));
    CHECK(row == std::array<float, 2>{9, 2});
    Returned<char> origin;
    REQUIRE_OK(keelOutputsGetOrigin(second, 0, 1, &origin.data, &origin.size));
    CHECK(origin.data == std::string{"second"});
}

TEST_CASE("A graph from keel.h keeps its arguments and options through serialization", "[capi]") {
    GraphHandle graph;
    const char* const layout = "HWC";
    const std::array<const char*, 2> edges{"images", "crop"};
    const std::array<float, 2> window{1, 2};
    const float left = 0;
    REQUIRE_OK(keelGraphCreate(graph.reset()));
    REQUIRE_OK(keelGraphAddOperator(graph, "mirror", "ExternalSource", nullptr, nullptr, 0, 1));
    REQUIRE_OK(keelGraphAddOperator(graph, "images", "ExternalSource", nullptr, nullptr, 0, 1));
    REQUIRE_OK(keelGraphSetTexts(graph, "images", "layout", &layout, 1));
    REQUIRE_OK(keelGraphAddOperator(graph, "crop", "Crop", nullptr, &edges[0], 1, 1));
    REQUIRE_OK(keelGraphSetReals(graph, "crop", "crop", window.data(), 2));
    REQUIRE_OK(keelGraphSetReals(graph, "crop", "crop_pos_x", &left, 1));
    REQUIRE_OK(keelGraphAddOperator(graph, "flip", "Flip", nullptr, &edges[1], 1, 1));
    REQUIRE_OK(keelGraphSetEdge(graph, "flip", "horizontal", "mirror"));
    REQUIRE_OK(keelGraphAddOutput(graph, "flip", KEEL_HOST));

    const KeelPipelineOptions stored{.size = sizeof stored, .batchSize = 2, .depth = 3, .hostDepth = 4};
    Returned<void> bytes;
    REQUIRE_OK(keelGraphSerialize(graph, &stored, &bytes.data, &bytes.size));
    REQUIRE_OK(keelGraphParse(bytes.data, bytes.size, graph.reset()));
    const KeelPipelineOptions overrides{.size = sizeof overrides, .depth = 1};
    PipelineHandle pipeline;
    REQUIRE_OK(keelPipelineCreate(graph, &overrides, pipeline.reset()));

    const std::array<std::int32_t, 6> pixels{1, 2, 3, 4, 5, 6};
    const std::array<std::int64_t, 6> shapes{1, 3, 1, 1, 3, 1};
    const std::array<std::int32_t, 2> mirrors{1, 0};
    const KeelBatch images{sizeof images, KEEL_INT32, KEEL_HOST, 2, 3, shapes.data(), nullptr, pixels.data()};
    const KeelBatch scalars{.size = sizeof scalars, .type = KEEL_INT32, .samples = 2, .data = mirrors.data()};
    REQUIRE_OK(keelPipelineFeed(pipeline, "images", &images, nullptr));
    REQUIRE_OK(keelPipelineFeed(pipeline, "mirror", &scalars, nullptr));
    OutputsHandle outputs;
    runInto(pipeline, outputs);
    CHECK(copyOf<std::int32_t>(outputs) == std::vector{2, 1, 4, 5});

    KeelPipelineInfo info = KEEL_INIT(KeelPipelineInfo);
    REQUIRE_OK(keelPipelineGetInfo(pipeline, &info));
    CHECK(std::array{info.batchSize, info.prefetchCount, info.inputs, info.outputs, info.operators, info.deviceBytes} ==
          std::array<std::size_t, 6>{2, 5, 2, 1, 4, 0});
    CHECK(info.hostBytes >= sizeof pixels);
    KeelPort port = KEEL_INIT(KeelPort);
    REQUIRE_OK(keelPipelineGetInput(pipeline, 0, &port));
    CHECK(port.name + std::to_string(port.rank) + port.layout == "images3HWC");
    REQUIRE_OK(keelPipelineGetOutput(pipeline, 0, &port));
    CHECK(port.name + std::to_string(port.rank) + port.layout == "flip-1");
    CHECK(port.type == KEEL_ANY_TYPE);
    KeelOperatorMemory memory = KEEL_INIT(KeelOperatorMemory);
    REQUIRE_OK(keelPipelineGetOperatorMemory(pipeline, 2, &memory));
    CHECK(memory.name == std::string{"crop"});
    CHECK(memory.outputBytes == 16);
}

TEST_CASE("keel.h describes a reader, and restores it from a checkpoint", "[capi]") {
    PipelineHandle original;
    PipelineHandle restored;
    makeReader(original);
    makeReader(restored);
    KeelReaderInfo reader = KEEL_INIT(KeelReaderInfo);
    REQUIRE_OK(keelPipelineGetReader(original, "files", &reader));
    CHECK(reader.samples == 5);
    CHECK(reader.shards == 1);

    OutputsHandle left;
    OutputsHandle right;
    REQUIRE_OK(keelPipelinePrefetch(original));
    runInto(original, left);
    Returned<void> checkpoint;
    Returned<void> userData;
    REQUIRE_OK(keelPipelineCheckpoint(original, "step 1", 6, &checkpoint.data, &checkpoint.size));
    CHECK_FAILS(keelPipelineRestore(restored, checkpoint.data, checkpoint.size - 1, nullptr, nullptr),
                KEEL_INVALID_ARGUMENT, "checkpoint");
    REQUIRE_OK(keelPipelineRestore(restored, checkpoint.data, checkpoint.size, &userData.data, &userData.size));
    CHECK(userData.text() == "step 1");
    for (int i = 0; i < 12; ++i) {
        runInto(original, left);
        runInto(restored, right);
        CHECK(copyOf<char>(left) == copyOf<char>(right));
    }
    CHECK_FAILS(keelPipelineRestore(restored, checkpoint.data, checkpoint.size, nullptr, nullptr), KEEL_INVALID_STATE,
                "before the first run");
}

TEST_CASE("A graph from keel.h uses a plugin, whose failure loses one batch", "[capi][plugin]") {
    const auto plugin = std::filesystem::read_symlink("/proc/self/exe").parent_path() / "../lib/libhistogram-plugin.so";
    const char* const input = "x";
    const std::int64_t bins = 3;
    GraphHandle graph;
    PipelineHandle pipeline;
    REQUIRE_OK(keelGraphCreate(graph.reset()));
    REQUIRE_OK(keelGraphAddOperator(graph, input, "ExternalSource", nullptr, nullptr, 0, 1));
    REQUIRE_OK(keelGraphAddOperator(graph, "counts", "Histogram", nullptr, &input, 1, 1));
    REQUIRE_OK(keelGraphSetIntegers(graph, "counts", "bins", &bins, 1));
    REQUIRE_OK(keelGraphAddOutput(graph, "counts", KEEL_HOST));
    CHECK_FAILS(keelPipelineCreate(graph, nullptr, pipeline.reset()), KEEL_INVALID_ARGUMENT, "Histogram");
    CHECK_FAILS(keelGraphLoadPlugin(graph, "absent.so"), KEEL_FAILED, "absent.so");
    REQUIRE_OK(keelGraphLoadPlugin(graph, plugin.c_str()));
    REQUIRE_OK(keelPipelineCreate(graph, nullptr, pipeline.reset()));

    const std::array<std::uint8_t, 16> data{0, 1, 4, 255};
    const Extents lengths{4};
    KeelBatch batch = rowsOf(data.data(), lengths);
    OutputsHandle outputs;
    REQUIRE_OK(keelPipelineFeed(pipeline, input, &batch, nullptr));
    REQUIRE_OK(keelPipelineRun(pipeline));
    CHECK_FAILS(keelPipelineNext(pipeline, nullptr, outputs.reset()), KEEL_BATCH_FAILED, "operator 'counts'");
    batch.type = KEEL_UINT8;
    REQUIRE_OK(keelPipelineFeed(pipeline, input, &batch, nullptr));
    runInto(pipeline, outputs);
    CHECK(copyOf<std::int32_t>(outputs) == std::vector{2, 2, 0});
}
