#include <climits>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <random>
#include <stdexcept>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "Pipeline/Serialization/Fields.h"
#include "Support/Checks.h"
#include "Support/Files.h"

import Keel.Test.Batches;

namespace keel::test {
namespace {

using namespace std::string_literals;

/// A pipeline of one Flip, named f, that has these fields.
std::string flipWith(const std::string& fields) {
    return field(2, 1) + field(5, field(1, "Flip") + field(5, "f") + fields);
}

auto settingsOf(const PipelineOptions& options) {
    return std::tuple{options.batchSize, options.threads, options.device,    options.seed,
                      options.async,     options.depth,   options.hostDepth, options.checkpoints};
}

void checkRoundTrip(const PipelineGraph& graph, const PipelineOptions& options) {
    const SerializedPipeline again = parsePipeline(serializePipeline(graph, options));
    CHECK((again.graph.operators == graph.operators));
    CHECK((again.graph.outputs == graph.outputs));
    CHECK((settingsOf(again.options) == settingsOf(options)));
}

TEST_CASE("A pipeline that DALI serialized is read in full", "[pipeline][serialization]") {
    const auto [graph, options] = parsePipeline(readFile(sourcePath("Tests/Data/Dali/coin_flip/pipeline_gpu.pb")));
    CHECK((settingsOf(options) ==
           settingsOf({.batchSize = 3, .threads = 2, .device = DeviceId::cpu(), .seed = 1, .checkpoints = false})));
    REQUIRE(graph.operators.size() == 3);
    const OperatorSpec& flip = graph.operators[2];
    CHECK(flip.type == "Flip");
    CHECK(flip.name == "__Flip_1");
    CHECK(flip.backend == Backend::Gpu);
    CHECK(flip.inputs == std::vector<Edge>{{"images", true}});
    CHECK((flip.arguments.at("horizontal") == Argument{Edge{"__CoinFlip_0"}}));
    CHECK((graph.operators[0].arguments.at("layout") == Argument("HWC")));
    CHECK(graph.outputs == std::vector<PipelineOutput>{{{"__Flip_1", true}}, {{"__CoinFlip_0"}}});
}

TEST_CASE("All of DALI's cases survive being written again", "[pipeline][serialization]") {
    int cases = 0;
    for (const auto& entry : std::filesystem::recursive_directory_iterator{sourcePath("Tests/Data/Dali")}) {
        if (entry.path().extension() != ".pb") continue;
        CAPTURE(entry.path());
        const auto [graph, options] = parsePipeline(readFile(entry.path()));
        checkRoundTrip(graph, options);
        ++cases;
    }
    CHECK(cases == 36);
}

TEST_CASE("Every setting and every kind of value is written and read back", "[pipeline][serialization]") {
    PipelineGraph graph;
    const Edge input = graph.input("in\0put"s, {DType::BF16, 0});
    const auto [first, second] = graph.add<2>("Unknown", {input, input},
                                              {{"device", "mixed"},
                                               {"flags", {true, false}},
                                               {"integers", {INT64_MIN, INT64_MAX}},
                                               {"real", -1e-40F},
                                               {"texts", {""s, "a\0\xFF"s}},
                                               {"nothing", std::vector<int>{}},
                                               {"each", input}});
    graph.output(first, {DType::U8, 3, "HWC"});
    graph.output(second.cpu());
    checkRoundTrip(graph, {});
    checkRoundTrip(graph, {.batchSize = 9, .threads = 5, .device = DeviceId::cuda(3), .seed = 0, .hostDepth = 7});
    checkRoundTrip(graph, {.device = DeviceId::cpu(), .seed = 1ULL << 63, .async = false, .checkpoints = false});
    checkRoundTrip(graph, {.async = false, .depth = 5, .hostDepth = 5});
    CHECK_REFUSED(serializePipeline(graph, {.seed = UINT64_MAX}), std::invalid_argument, "read back as none");

    graph.add("Unknown", {}, {{"many", std::vector(50000, true)}});
    checkRoundTrip(graph, {});
}

TEST_CASE("Values are written in their parameters' types", "[pipeline][serialization]") {
    PipelineGraph graph;
    graph.types.push_back({.name = "Own",
                           .parameters = {{"real", Parameter::Real}, {"list", Parameter::Reals}, {"whole"}},
                           .inputs = {0, 0}});
    graph.add("Own", {}, {{"real", 18}, {"list", 2}, {"whole", false}});
    CHECK((parsePipeline(serializePipeline(graph, {})).graph.operators[0].arguments ==
           OperatorArguments{{"real", 18.0F}, {"list", {2.0F}}, {"whole", 0}}));

    graph.operators[0].arguments = {{"list", std::vector<int>{}}};
    CHECK(serializePipeline(graph, {}).find(field(1, "list") + field(2, "float")) != std::string::npos);
    graph.operators[0].arguments = {{"other", 1}};
    CHECK_REFUSED(serializePipeline(graph, {}), std::invalid_argument, "'other' is not supported");
}

TEST_CASE("Old, sparse and later files are read", "[pipeline][serialization]") {
    const std::string output = field(7, field(1, "x") + field(2, "cpu") + field(3, 0));
    auto [graph, options] = parsePipeline(field(1, INT64_MAX) + field(2, -1) + field(3, 1) + field(6, "x") + output +
                                          field(9, -1) + field(99, "unknown"));
    CHECK((settingsOf(options) == settingsOf({.batchSize = -1, .threads = INT_MAX, .checkpoints = false})));
    CHECK_REFUSED(Pipeline(graph, options), std::invalid_argument, "batch size");
    CHECK(Pipeline{graph, {.threads = 1}}.inputs().at(0).name == "x");
    CHECK(parsePipeline(field(2, 1) + field(5, field(1, "Flip"))).graph.operators.at(0).name == "__Flip_0");
}

TEST_CASE("An argument that makes no sense is refused by name", "[pipeline][serialization]") {
    const auto refused = [](const std::string& fields, const std::string& words) {
        CHECK_REFUSED(parsePipeline(flipWith(fields)), std::invalid_argument, "operator 'f' (Flip): " + words);
    };
    const std::string one = field(1, "a") + field(2, "int64") + field(4, 1);
    refused(field(4, one + field(8, 0)) + field(4, one + field(8, 0)), "the argument 'a' is given twice");
    refused(field(4, one + field(4, 2) + field(8, 0)), "the argument 'a' holds 2 values");
    refused(field(4, one + field(8, 1)), "the argument 'a' is a list with values outside");
    refused(field(4, field(1, "a") + field(2, "TFFeature") + field(8, 0)), "the argument 'a' has the type 'TFFeature'");
    refused(field(4, one + field(1, "device") + field(8, 0)), "the argument 'device' needs text");
    refused(field(2, field(1, "x") + field(2, "tpu") + field(3, 0)), "'x' is on 'tpu'");
}

TEST_CASE("Garbage is refused, however deep or dense", "[pipeline][serialization]") {
    for (const std::string& bytes :
         {""s, "not a pipeline"s, std::string(100, '\xFF'), "\x10\x01\x2A\xFF\xFF\xFF\x7F"s}) {
        CHECK_REFUSED(parsePipeline(bytes), std::invalid_argument, "not a serialized pipeline");
    }

    // Each list's only element is the next, so the headers are made from the inside out and stored in reverse.
    const std::string list = field(1, "a") + field(8, 1);
    std::string nested{list.rbegin(), list.rend()};
    for (int depth = 0; depth < 200000; ++depth) {
        const std::string header = list + varint(7 << 3 | 2) + varint(nested.size());
        nested.append(header.rbegin(), header.rend());
    }
    CHECK_REFUSED(parsePipeline(flipWith(field(4, std::string{nested.rbegin(), nested.rend()}))), std::invalid_argument,
                  "a list of lists");
    CHECK_REFUSED(parsePipeline(field(2, 1) + std::string(1 << 20, '\x18')), std::invalid_argument, "not a serialized");
}

TEST_CASE("A damaged pipeline is read or refused, and nothing worse", "[pipeline][serialization]") {
    const std::string whole = readFile(sourcePath("Tests/Data/Dali/coin_flip/pipeline.pb"));
    std::mt19937 random{1};
    std::size_t refusals = 0;
    for (std::size_t i = 0; i < whole.size(); ++i) {
        std::string changed = whole;
        changed[i] = static_cast<char>(random());
        for (const std::string& bytes : {changed, whole.substr(0, i)}) {
            try {
                parsePipeline(bytes);
            } catch (const std::invalid_argument&) {
                ++refusals;
            }
        }
    }
    CHECK(refusals > whole.size());
}

}  // namespace
}  // namespace keel::test
