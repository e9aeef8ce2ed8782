// The limits on a pipeline's size, through C++, keel.h and DALI's API.

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "CApi/Handles.h"
#include "Pipeline/Serialization/Fields.h"
#include "Support/Caps.h"

#include "CApi/Dali.h"

using namespace keel;
using namespace keel::test;

namespace {

using Refusal = std::invalid_argument;

std::string repeated(const std::string& bytes, int times) {
    std::string all;
    for (int i = 0; i < times; ++i) all += bytes;
    return all;
}

/// Address space that takes no memory, and that may not be read.
auto untouchable(std::size_t bytes) {
    void* const data = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(data != MAP_FAILED);
    const auto unmap = [bytes](char* start) { munmap(start, bytes); };
    return std::unique_ptr<char, decltype(unmap)>{static_cast<char*>(data), unmap};
}

std::string pipelineOf(const std::string& type, const OperatorArguments& arguments,
                       const PipelineOptions& options = {}) {
    PipelineGraph graph;
    const Edge x = graph.input("x");
    graph.output(type == "ExternalSource" ? graph.add(type, {}, arguments) : graph.add(type, {x}, arguments));
    return serializePipeline(graph, options);
}

void checkRefusedEverywhere(std::string_view bytes, const std::string& words) {
    CAPTURE(words);
    const Caps caps;
    const auto inCpp = [&] {
        const auto [graph, options] = parsePipeline(bytes);
        return Pipeline{graph, options};
    };
    CHECK_REFUSED(inCpp(), Refusal, words);

    const auto inC = [&] {
        GraphHandle graph;
        PipelineHandle pipeline;
        const KeelStatus parsed = keelGraphParse(bytes.data(), bytes.size(), graph.reset());
        return parsed != KEEL_OK ? parsed : keelPipelineCreate(graph, nullptr, pipeline.reset());
    };
    CHECK_FAILS(inC(), KEEL_INVALID_ARGUMENT, words);

    daliPipelineHandle handle = nullptr;
    CHECK_REFUSED(daliDeserializeDefault(&handle, bytes.data(), static_cast<int>(bytes.size())), std::runtime_error,
                  words);
}

}  // namespace

TEST_CASE("A serialized pipeline that is past a limit is refused quickly, in every API", "[capi][limits]") {
    // Fields that follow a message are merged into it.
    const std::string small = pipelineOf("Copy", {}, {.threads = 1});
    const std::string edge = field(1, "x") + field(2, "cpu") + field(3, 0);
    const auto withCopy = [&](const std::string& fields) { return small + field(5, field(1, "Copy") + fields); };
    const std::map<std::string, std::string> cases{
        {"limit is 16384 operators in a pipeline, found 100002",
         small + repeated(field(5, field(1, "Copy") + field(2, edge)), 100'000)},
        {"limit is 1024 inputs of a pipeline, found 1025", small + repeated(field(6, "y"), 1024)},
        {"limit is 1024 outputs of a pipeline, found 1025", small + repeated(field(7, edge), 1024)},
        {"(Copy): the limit is 1024 inputs of an operator", withCopy(repeated(field(2, edge), 1025))},
        {"(Copy): the limit is 1024 outputs of an operator", withCopy(repeated(field(3, edge), 1025))},
        {"limit is 4096 bytes in an operator's name", withCopy(field(5, std::string(4097, 'n')))},
        {"limit is 8 axes in a sample, found 9", small + field(7, edge + field(6, 9))},
        {"(ExternalSource): the limit is 8 axes", pipelineOf("ExternalSource", {{"ndim", 9}})},
        {"(Transpose): the limit is 8 axes",
         pipelineOf("Transpose", {{"perm", std::vector(10'000, 0)}}, {.threads = 1})},
        {"limit is 256 bytes in an expression",
         pipelineOf("ArithmeticGenericOp", {{"expression_desc", repeated("abs(", 100'000)}}, {.threads = 1})},
        {"batch size must be from 1 to 1048576", pipelineOf("Copy", {}, {.batchSize = INT32_MAX})},
        {"number of threads must be from 0 to 1024", pipelineOf("Copy", {}, {.threads = INT32_MAX})},
        {"pipeline's queue depth must be from 1 to 1024", pipelineOf("Copy", {}, {.depth = INT32_MAX})},
        {"host queue depth must be from 1 to 1024", pipelineOf("Copy", {}, {.hostDepth = INT32_MAX})}};
    for (const auto& [words, bytes] : cases) checkRefusedEverywhere(bytes, words);

    constexpr std::size_t size = (std::size_t{1} << 30) + 1;
    checkRefusedEverywhere({untouchable(size).get(), size}, "limit is 1073741824 bytes in a serialized pipeline");
}

TEST_CASE("A graph runs with as many operators as the limit, and takes no more", "[capi][limits]") {
    PipelineGraph graph;
    Edge edge = graph.input("x");
    while (graph.operators.size() < 16'384) edge = graph.add("Copy", {edge});
    graph.output(edge);
    const std::string bytes = serializePipeline(graph, {});
    DaliPipeline pipeline{bytes, {.threads = 1}};
    pipeline.feed("x", rowOf({7}));
    CHECK(pipeline.runAndRead().values() == std::vector{7.0});

    GraphHandle full;
    GraphHandle empty;
    REQUIRE_OK(keelGraphParse(bytes.data(), bytes.size(), full.reset()));
    REQUIRE_OK(keelGraphCreate(empty.reset()));
    const std::string words = "limit is 16384 operators";
    const Caps caps;
    CHECK_FAILS(keelGraphAddOperator(full, "y", "Copy", nullptr, nullptr, 0, 1), KEEL_INVALID_ARGUMENT, words);
    CHECK_FAILS(keelGraphAddOperator(empty, "y", "Copy", nullptr, nullptr, 0, SIZE_MAX), KEEL_INVALID_ARGUMENT,
                "limit is 1024 outputs of an operator");
    CHECK_REFUSED(graph.add("Copy", {edge}), Refusal, words);
    CHECK_REFUSED(PipelineGraph{}.input(std::string(4097, 'n')), Refusal, "limit is 4096 bytes");
    graph.operators.emplace_back();
    CHECK_REFUSED((Pipeline{graph, {}}), Refusal, words);
    CHECK_REFUSED(serializePipeline(graph, {}), Refusal, words);
}

TEST_CASE("A checkpoint that is past the limit is neither written nor read, in any API", "[capi][limits]") {
    constexpr std::size_t limit = std::size_t{64} << 20;
    const std::string words = "limit is 67108864 bytes in a checkpoint";
    const std::string bytes = pipelineOf("Copy", {}, {.threads = 1});
    const auto [graph, options] = parsePipeline(bytes);
    Pipeline inCpp{graph, options};
    PipelineHandle inC;
    makeCast(inC);
    DaliPipeline inDali{bytes};
    const std::size_t size = 16 * limit;
    const auto huge = untouchable(size);
    std::string justFits(limit, 'u');

    // Its frame takes this one past the limit, and it could not be read back.
    CHECK_REFUSED(inCpp.checkpoint(justFits), Refusal, words);

    const Caps caps;
    CHECK_REFUSED(inCpp.checkpoint({huge.get(), size}), Refusal, words);
    CHECK_REFUSED(inCpp.restore({huge.get(), size}), Refusal, words);
    Returned<void> written;
    CHECK_FAILS(keelPipelineCheckpoint(inC, huge.get(), size, &written.data, &written.size), KEEL_INVALID_ARGUMENT,
                words);
    CHECK_FAILS(keelPipelineRestore(inC, huge.get(), size, nullptr, nullptr), KEEL_INVALID_ARGUMENT, words);
    const daliExternalContextCheckpoint context{.iterator_data = {justFits.data(), justFits.size()}};
    char* none = nullptr;
    CHECK_REFUSED(daliGetSerializedCheckpoint(inDali, &context, &none, &written.size), std::runtime_error, words);
    CHECK_REFUSED(daliRestoreFromSerializedCheckpoint(inDali, huge.get(), size, nullptr), std::runtime_error, words);
}
