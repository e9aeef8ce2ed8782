#include "Vision/Preprocessing.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

#include "Support/Checks.h"
#include "Support/Files.h"

import Keel.Test.Batches;

using namespace keel;
using namespace keel::test;

namespace {

constexpr vision::ModelInput colourModel{3, 6, 8};

std::string dataFile(const std::string& name) {
    return readFile(sourcePath("Tests/Data") / name);
}

PipelineGraph graphFor(const std::string& settings, const vision::ModelInput& model = colourModel, bool onGpu = false) {
    const TemporaryFolder folder;
    writeFile(folder / "preprocessor_config.json", settings);
    return vision::readPreprocessing(folder.path(), model, onGpu);
}

HostBatch outputOf(const PipelineGraph& graph, const std::vector<std::string>& files) {
    Pipeline pipeline{graph, {.batchSize = static_cast<int>(files.size()), .threads = 2, .async = false}};
    pipeline.feed(vision::encodedInput, HostBatch::ofFiles(files).view());
    pipeline.run();
    return fetch(pipeline).front();
}

}  // namespace

TEMPLATE_TEST_CASE("Images are prepared as transformers prepares them", "[vision]", Cpu, Cuda) {
    contextOn(TestType::id);
    const bool onGpu = TestType::id.type == DeviceType::Cuda;
    const std::vector<double> stored = HostBatch::read({sourcePath("Tests/Data/Vision/preprocessed.npy")}).values();
    std::size_t next = 0;
    std::set<std::vector<std::byte>> ofOptions;
    for (const nlohmann::json& entry : nlohmann::json::parse(dataFile("Vision/preprocessed.json"))) {
        const auto kind = entry["kind"].get<std::string>();
        const auto names = entry["images"].get<std::vector<std::string>>();
        std::vector<std::string> files(names.size());
        std::ranges::transform(names, files.begin(), dataFile);
        const vision::ModelInput model{kind == "grey" ? 1 : 3, 6, 8};
        const PipelineGraph graph = graphFor(entry["settings"].dump(), model, onGpu);

        INFO(entry["settings"].dump());
        const HostBatch found = outputOf(graph, files);
        REQUIRE(found.shape == TensorListShape::uniform(files.size(), {model.channels, 6, 8}));
        if (kind == "option") CHECK(ofOptions.insert(found.bytes).second);
        for (std::size_t i = 0; i < names.size(); ++i) {
            double largest = 0;
            for (const double value : found.values(i)) {
                const double expected = stored.at(next++);
                largest = std::max(std::abs(value - expected) / std::max(std::abs(expected), 1.), largest);
            }
            INFO(names[i]);
            CHECK(largest <= 1e-6);
        }
    }
    CHECK(next == stored.size());
}

TEST_CASE("A processor's own file comes first, if it has an image processor", "[vision]") {
    const TemporaryFolder folder;
    const auto read = [&] { return vision::readPreprocessing(folder.path(), colourModel, false).operators; };
    CHECK_REFUSED(read(), std::runtime_error, "preprocessor_config.json: no such file");
    const std::string linear = R"({"size": [6, 8]})";
    const std::string cubic = R"({"size": [6, 8], "resample": 3})";
    writeFile(folder / "preprocessor_config.json", linear);
    writeFile(folder / "processor_config.json", "{}");
    CHECK((read() == graphFor(linear).operators));
    writeFile(folder / "processor_config.json", R"({"image_processor": )" + cubic + "}");
    CHECK((read() == graphFor(cubic).operators));
    CHECK((read() != graphFor(linear).operators));
}

TEST_CASE("Preprocessing that cannot be followed is refused by name", "[vision]") {
    const auto refuses = [](const std::string& members, const std::string& words) {
        CHECK_REFUSED(graphFor(R"({"size": [6, 8], )" + members + "}"), std::runtime_error, words);
    };
    refuses(R"("image_processor_type": "CLIPImageProcessor")", "CLIPImageProcessor");
    refuses(R"("feature_extractor_type": "BeitFeatureExtractor")", "BeitFeatureExtractor");
    refuses(R"("auto_map": {"AutoImageProcessor": "own.Processor"})", "own code");
    refuses(R"("do_pad": true)", "do_pad");
    refuses(R"("input_data_format": "channels_first")", "input_data_format");
    refuses(R"("size": {"shortest_edge": 6, "longest_edge": 8})", "longest_edge");
    refuses(R"("size": {"max_height": 6, "max_width": 8})", "max_height");
    refuses(R"("size": {"height": 6})", "size.width");
    refuses(R"("size": {"height": 16385, "width": 8})",
            "size.height is 16385; expected a whole number from 1 to 16384");
    refuses(R"("size": [6])", "a height and a width");
    refuses(R"("size": [8, 6])", "gives a height of 8 and a width of 6, but the model takes 6 and 8");
    refuses(R"("size": null)", "size is null");
    refuses(R"("size": {"shortest_edge": 8})", "a shortest edge of 8");
    refuses(R"("do_center_crop": true)", "crop_size");
    refuses(R"("do_center_crop": true, "crop_size": 6)", "gives a height of 6 and a width of 6");
    refuses(R"("image_processor_type": "DeiTImageProcessor")", "means a height of 224");
    refuses(R"("resample": 6)", "resample");
    refuses(R"("rescale_factor": 0)", "rescale_factor");
    refuses(R"("image_mean": [0.5])", "the model's channels, which are 3");
    refuses(R"("image_std": [1, 0, 1])", "image_std");
    CHECK_REFUSED(graphFor("{}"), std::runtime_error, "size is missing, which means a height of 224");
    CHECK_REFUSED(graphFor("{}", {4, 224, 224}), std::runtime_error, "takes 4 channels");
    CHECK_REFUSED(graphFor("[]"), std::runtime_error, "preprocessor_config.json");
}

TEST_CASE("An image with a damaged orientation tag is still decoded", "[vision][decoder]") {
    const std::string whole = dataFile("Vision/exif6.jpg");
    const std::size_t begin = whole.find("Exif");
    std::vector<std::string> files;
    for (std::size_t at = begin; at < whole.find("\xFF\xDB"); ++at) {
        for (const char byte : {'\0', '\x7F', '\xFF'}) files.emplace_back(whole)[at] = byte;
    }
    const HostBatch found =
        runOperator(Cpu::id, "decoders__Image", {HostBatch::ofFiles(files)}, {{"adjust_orientation", true}}).front();
    const auto upright = std::ranges::count(found.shape, TensorShape{27, 18, 3});
    const auto asStored = std::ranges::count(found.shape, TensorShape{18, 27, 3});
    CHECK(upright > 0);
    CHECK(asStored > 0);
    CHECK(upright + asStored == std::ssize(files));
}
