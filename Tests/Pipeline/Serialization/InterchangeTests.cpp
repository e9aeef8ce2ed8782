// Whole pipelines that pass between Keel and DALI. Scripts/Fixtures/make_serialized.py is DALI's side.
#include <catch2/matchers/catch_matchers_vector.hpp>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "Support/Checks.h"
#include "Support/Files.h"

import Keel.Test.Batches;

namespace keel::test {
namespace {

std::filesystem::path fixture(const std::string& name) {
    return sourcePath("Tests/Data/Pipeline/Serialization") / name;
}

/// Points the reader, which comes first, at its files.
Pipeline start(SerializedPipeline stored) {
    stored.graph.operators.front().arguments["file_root"] = sourcePath("Tests/Data/Dali/file_reader/data").string();
    return {stored.graph, stored.options};
}

/// Uses every operator, with values that are not yet of their parameters' types.
PipelineGraph everyOperator() {
    PipelineGraph graph;
    const auto [files, labels] =
        graph.add<2>("readers__File", {}, {{"file_root", "data"}, {"file_filters", "*.jpg"}, {"pad_last_batch", 1}});
    const Edge mirror = graph.input("mirror", {DType::I32, 0});
    const Edge images = graph.add("decoders__Image", {files}, {{"output_type", 0}});
    const Edge crops = graph.add("Crop", {images}, {{"crop", {5, 6}}, {"crop_pos_x", 1}});
    graph.output(labels, {DType::I32, 1});
    graph.output(graph.add("Resize", {crops}, {{"size", 3}, {"dtype", DType::F32}, {"antialias", 0}}));
    graph.output(graph.add("CropMirrorNormalize", {crops}, {{"mirror", mirror}, {"mean", 128}, {"std", {2, 4, 8}}}));
    graph.output(graph.add("Flip", {crops}, {{"horizontal", false}, {"vertical", true}}), {.layout = "HWC"});
    graph.output(graph.add("Pad", {graph.add("Transpose", {crops}, {{"perm", {2, 0, 1}}})},
                           {{"axes", std::vector<int>{}}, {"align", 4}, {"fill_value", 9}}));
    graph.output(graph.add("Normalize", {crops}, {{"mean", 100}, {"stddev", 2}, {"scale", 3}}));
    const Edge constant = graph.add("Constant", {}, {{"fdata", {1, 2, 3}}, {"shape", 3}});
    graph.output(graph.add("ArithmeticGenericOp", {constant},
                           {{"expression_desc", "mul(&0 $0:float32)"}, {"real_constants", 100}}));
    graph.output(graph.add("Cast", {graph.outputs.back().edge}, {{"dtype", DType::U8}}));

    // These leave nothing to chance.
    graph.output(graph.add("random__CoinFlip", {}, {{"probability", 1}, {"shape", 2}, {"seed", 5}}));
    graph.output(graph.add("random__Uniform", {}, {{"values", 4}}));
    graph.output(graph.add("RandomResizedCrop", {graph.add("Crop", {crops}, {{"crop_h", 4}, {"crop_w", 4}})},
                           {{"size", {4, 4}}, {"random_area", {1, 1}}, {"random_aspect_ratio", {1, 1}}}));
    return graph;
}

TEST_CASE("DALI runs a pipeline that Keel wrote, with the same outputs", "[pipeline][serialization]") {
    const std::string bytes =
        serializePipeline(everyOperator(), {.batchSize = 2, .device = DeviceId::cpu(), .seed = 1});
    if (bytes != readFile(fixture("written.pb"))) {
        const std::filesystem::path fresh = std::filesystem::temp_directory_path() / "written.pb";
        writeFile(fresh, bytes);
        FAIL("DALI has not seen these bytes. Replace the fixture with " << fresh << " and run make_serialized.py.");
    }

    Pipeline pipeline = start(parsePipeline(bytes));
    pipeline.feed("mirror", HostBatch::of(DType::I32, TensorListShape::uniform(2, {}), {1, 0}).view());
    pipeline.run();
    const std::vector<HostBatch> outputs = fetch(pipeline);
    for (std::size_t output = 0; output < outputs.size(); ++output) {
        CAPTURE(output);
        const std::string stem = "written_out" + std::to_string(output);
        const HostBatch expected = HostBatch::read({fixture(stem + "_s0.npy"), fixture(stem + "_s1.npy")});
        CHECK(outputs[output].type == expected.type);
        REQUIRE(outputs[output].shape == expected.shape);
        CHECK_THAT(outputs[output].values(), Catch::Matchers::Approx(expected.values()).margin(1e-3));
    }
}

TEST_CASE("Former names, declared outputs and separate depths are read from DALI", "[pipeline][serialization]") {
    const SerializedPipeline stored = parsePipeline(readFile(fixture("idioms.pb")));
    CHECK(stored.options.hostDepth == 3);
    CHECK(stored.options.depth == 4);
    CHECK(stored.options.checkpoints);
    CHECK(stored.graph.outputs.at(0).declared == BatchDeclaration{DType::I32, 1});

    Pipeline pipeline = start(stored);
    pipeline.run();
    const std::vector<HostBatch> outputs = fetch(pipeline);
    CHECK(outputs.at(0).values() == std::vector<double>{0, 0});
    CHECK(std::floor(outputs.at(2).values().at(0)) == 2);
    CHECK(outputs.at(3).shape == TensorListShape::uniform(2, {6, 8, 3}));
}

TEST_CASE("Operators that DALI made from one call draw alike", "[pipeline][serialization]") {
    const SerializedPipeline stored = parsePipeline(readFile(fixture("idioms.pb")));
    Pipeline pipeline = start(parsePipeline(serializePipeline(stored.graph, stored.options)));
    pipeline.run();
    const std::vector<HostBatch> outputs = fetch(pipeline);
    CHECK(outputs.at(3).values() == outputs.at(4).values());
}

}  // namespace
}  // namespace keel::test
