// The rules that hold throughout keel.h.

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <thread>
#include <vector>

#include "CApi/Handles.h"

using namespace keel::test;

TEST_CASE("keel.h refuses null handles, and clears what it would have returned", "[capi]") {
    int stale = 0;
    auto* pipeline = reinterpret_cast<KeelPipeline*>(&stale);
    void* bytes = &stale;
    std::size_t size = 1;
    CHECK_FAILS(keelPipelineCreate(nullptr, nullptr, &pipeline), KEEL_INVALID_ARGUMENT, "'graph' is null");
    CHECK_FAILS(keelGraphSerialize(nullptr, nullptr, &bytes, &size), KEEL_INVALID_ARGUMENT, "'graph' is null");
    CHECK((pipeline == nullptr && bytes == nullptr && size == 0));

    GraphHandle graph;
    OutputsHandle outputs;
    KeelBatch batch = KEEL_INIT(KeelBatch);
    Returned<std::int32_t> ids;
    Returned<char> text;
    Returned<float> scores;
    for (const KeelStatus status : {keelGraphCreate(nullptr),
                                    keelGraphParse(nullptr, 1, graph.reset()),
                                    keelGraphLoadPlugin(nullptr, ""),
                                    keelGraphAddOperator(nullptr, "", "", nullptr, nullptr, 0, 1),
                                    keelGraphSetEdge(nullptr, "", "", ""),
                                    keelGraphAddOutput(nullptr, "", KEEL_HOST),
                                    keelPipelineGetInfo(nullptr, nullptr),
                                    keelPipelineGetInput(nullptr, 0, nullptr),
                                    keelPipelineGetOutput(nullptr, 0, nullptr),
                                    keelPipelineGetOperatorMemory(nullptr, 0, nullptr),
                                    keelPipelineGetReader(nullptr, "", nullptr),
                                    keelPipelineFeed(nullptr, "", &batch, nullptr),
                                    keelPipelineRun(nullptr),
                                    keelPipelinePrefetch(nullptr),
                                    keelPipelineNext(nullptr, nullptr, outputs.reset()),
                                    keelPipelineCheckpoint(nullptr, nullptr, 0, &bytes, &size),
                                    keelPipelineRestore(nullptr, nullptr, 0, nullptr, nullptr),
                                    keelOutputsGet(nullptr, 0, &batch),
                                    keelOutputsGetOrigin(nullptr, 0, 0, &text.data, &text.size),
                                    keelOutputsCopy(nullptr, 0, &stale, 0, KEEL_HOST, nullptr),
                                    keelOutputsCopySamples(nullptr, 0, nullptr, 0, KEEL_HOST, nullptr),
                                    keelTokenizerLoad(nullptr, nullptr),
                                    keelTokenizerEncode(nullptr, "", 0, 0, &ids.data, &ids.size),
                                    keelTokenizerDecode(nullptr, nullptr, 0, 0, &text.data, &text.size),
                                    keelModelFootprint(nullptr, "h100", nullptr, nullptr),
                                    keelModelLoad(nullptr, nullptr, nullptr, nullptr),
                                    keelModelGenerate(nullptr, nullptr, 0, 1, nullptr, &ids.data, &ids.size, nullptr),
                                    keelModelScore(nullptr, nullptr, 0, &scores.data, &scores.size)}) {
        CHECK(status == KEEL_INVALID_ARGUMENT);
    }
}

TEST_CASE("Each thread has its own last error", "[capi]") {
    CHECK(keelPipelineRun(nullptr) == KEEL_INVALID_ARGUMENT);
    std::string before;
    std::jthread{[&] {
        before = keelLastError();
        keelGraphCreate(nullptr);
    }}.join();
    CHECK(before.empty());
    CHECK(keelLastError() == std::string{"'pipeline' is null"});
    CHECK_THAT(keelVersion(), Catch::Matchers::Matches(R"(\d+\.\d+\.\d+)"));
}

TEST_CASE("keel.h takes the structs of older and newer callers", "[capi]") {
    struct Newer {
        KeelPipelineOptions options{.size = sizeof(Newer), .batchSize = 3, .depth = 5};
        std::size_t later = 0;
    } newer;
    GraphHandle graph;
    PipelineHandle pipeline;
    REQUIRE_OK(keelGraphCreate(graph.reset()));
    REQUIRE_OK(keelGraphAddOperator(graph, "x", "ExternalSource", nullptr, nullptr, 0, 1));
    REQUIRE_OK(keelGraphAddOutput(graph, "x", KEEL_HOST));
    REQUIRE_OK(keelPipelineCreate(graph, &newer.options, pipeline.reset()));
    newer.later = 1;
    CHECK_FAILS(keelPipelineCreate(graph, &newer.options, pipeline.reset()), KEEL_INVALID_ARGUMENT, "sets a field");
    newer.options.size = 0;
    CHECK_FAILS(keelPipelineCreate(graph, &newer.options, pipeline.reset()), KEEL_INVALID_ARGUMENT, "KEEL_INIT");

    newer.options.size = offsetof(KeelPipelineOptions, mode);
    REQUIRE_OK(keelPipelineCreate(graph, &newer.options, pipeline.reset()));
    KeelPipelineInfo older{.size = offsetof(KeelPipelineInfo, inputs), .inputs = 77};
    REQUIRE_OK(keelPipelineGetInfo(pipeline, &older));
    CHECK(older.batchSize == 3);
    CHECK(older.prefetchCount == 2);
    CHECK(older.inputs == 77);
}

TEST_CASE("keel.h names the mistakes in a graph", "[capi]") {
    GraphHandle graph;
    PipelineHandle pipeline;
    const char* const unknown = "y";
    const char* const null = nullptr;
    constexpr KeelStatus invalid = KEEL_INVALID_ARGUMENT;
    CHECK_FAILS(keelGraphParse("garbage", 7, graph.reset()), invalid, "pipeline");
    REQUIRE_OK(keelGraphCreate(graph.reset()));
    REQUIRE_OK(keelGraphAddOperator(graph, "x", "ExternalSource", nullptr, nullptr, 0, 1));
    CHECK_FAILS(keelGraphAddOperator(graph, "x", "Cast", nullptr, nullptr, 0, 1), invalid, "'x' already");
    CHECK_FAILS(keelGraphAddOperator(graph, "z", "Cast", nullptr, &unknown, 1, 1), invalid, "writes 'y'");
    CHECK_FAILS(keelGraphAddOperator(graph, "z", "Cast", nullptr, &null, 1, 1), invalid, "null");
    CHECK_FAILS(keelGraphAddOperator(graph, "z", "Cast", "tpu", nullptr, 0, 1), invalid, "'tpu'");
    CHECK_FAILS(keelGraphAddOperator(graph, "z", "Cast", nullptr, nullptr, 0, SIZE_MAX), invalid, "outputs");
    CHECK_FAILS(keelGraphSetTexts(graph, "z", "layout", &unknown, 1), invalid, "no operator 'z'");
    CHECK_FAILS(keelGraphSetTexts(graph, "x", "layout", &null, 1), invalid, "null");
    CHECK_FAILS(keelGraphSetReals(graph, "x", "ndim", nullptr, 1), invalid, "null");
    CHECK_FAILS(keelGraphSetEdge(graph, "x", "ndim", "x"), invalid, "no earlier operator");
    CHECK_FAILS(keelGraphAddOutput(graph, "x", 2), invalid, "'place' is 2");

    REQUIRE_OK(keelGraphAddOutput(graph, "x", KEEL_GPU));
    const KeelPipelineOptions absent{.size = sizeof absent, .device = "cuda:9999"};
    CHECK(keelPipelineCreate(graph, &absent, pipeline.reset()) == KEEL_FAILED);
    REQUIRE_OK(keelGraphSetTexts(graph, "x", "colour", &unknown, 1));
    CHECK_FAILS(keelPipelineCreate(graph, nullptr, pipeline.reset()), invalid, "'colour' is not supported");
}

TEST_CASE("keel.h tells the failures of a running pipeline apart", "[capi]") {
    PipelineHandle pipeline;
    OutputsHandle outputs;
    OutputsHandle another;
    makeCast(pipeline, {.size = sizeof(KeelPipelineOptions), .threads = 1, .depth = 1, .hostBytesCap = 3 << 20});
    CHECK_FAILS(keelPipelineNext(pipeline, nullptr, outputs.reset()), KEEL_INVALID_STATE, "no batch is scheduled");
    CHECK_FAILS(keelPipelineRun(pipeline), KEEL_INVALID_STATE, "feed it first");

    const std::vector<std::int32_t> data(1 << 20);
    std::vector<std::int64_t> lengths{1 << 20};
    KeelBatch batch = rowsOf(data.data(), lengths);
    CHECK_FAILS(keelPipelineFeed(pipeline, "x", &batch, nullptr), KEEL_OUT_OF_MEMORY, "4194304");
    lengths[0] = 2;
    for (int i = 0; i < 2; ++i) {
        REQUIRE_OK(keelPipelineFeed(pipeline, "x", &batch, nullptr));
        REQUIRE_OK(keelPipelineRun(pipeline));
    }
    batch.samples = SIZE_MAX;
    CHECK_FAILS(keelPipelineFeed(pipeline, "x", &batch, nullptr), KEEL_INVALID_ARGUMENT, "1 to 2 samples");

    REQUIRE_OK(keelPipelineNext(pipeline, nullptr, outputs.reset()));
    CHECK_FAILS(keelPipelineNext(pipeline, nullptr, another.reset()), KEEL_INVALID_STATE, "release them first");
    float to = 0;
    CHECK_FAILS(keelOutputsCopy(outputs, 0, &to, sizeof to, KEEL_HOST, nullptr), KEEL_INVALID_ARGUMENT, "8 bytes");
    CHECK_FAILS(keelOutputsCopySamples(outputs, 0, nullptr, 0, KEEL_HOST, nullptr), KEEL_INVALID_ARGUMENT, "addresses");
    CHECK_FAILS(keelOutputsGet(outputs, 1, &batch), KEEL_INVALID_ARGUMENT, "no output 1");
    REQUIRE_OK(keelPipelineNext(pipeline, nullptr, outputs.reset()));
}
