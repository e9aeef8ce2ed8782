// ResNet and DINOv2, from image files, against what transformers gave for the same folders.

#include <cmath>
#include <cstddef>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <numeric>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "Support/Checks.h"
#include "Support/Files.h"

#include "Models/Agreement.h"

using namespace keel;
using namespace keel::test;

namespace {

namespace fs = std::filesystem;
using nlohmann::json;

fs::path folderOf(const std::string& name) {
    return sourcePath("Tests/Data/Models/" + name);
}

json expectedOf(const std::string& name) {
    return json::parse(readFile(folderOf(name) / "expected.json"));
}

std::vector<fs::path> filesOf(const json& expected) {
    std::vector<fs::path> files;
    for (const json& name : expected["images"]) files.push_back(sourcePath("Tests/Data") / name.get<std::string>());
    return files;
}

void checkCosines(const Rows& found, const Rows& wanted, double least) {
    const auto dot = [](const auto& a, const auto& b) {
        return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
    };
    REQUIRE(found.size() == wanted.size());
    for (std::size_t i = 0; i < found.size(); ++i) {
        REQUIRE(found[i].size() == wanted[i].size());
        CHECK(dot(found[i], wanted[i]) / std::sqrt(dot(found[i], found[i]) * dot(wanted[i], wanted[i])) >= least);
    }
}

}  // namespace

TEMPLATE_TEST_CASE("ResNet and DINOv2 agree with transformers, in their planned memory", "[vision][families]", Cpu,
                   Cuda) {
    for (const std::string name : {"resnet", "resnet-options", "resnet-basic", "dinov2", "dinov2-options"}) {
        const json expected = expectedOf(name);
        for (const DType type : allTypes) {
            CAPTURE(name, toString(type));
            const auto context = contextOn(TestType::id);
            const ImageClassifierOptions options{.model = {.type = type, .batch = 4}, .threads = 1};
            const Footprint planned =
                ImageClassifier::footprint(context->getSpec(), ModelConfig::read(folderOf(name)), options);
            ImageClassifier model{*context, folderOf(name), options};
            const std::size_t allocations = context->getMemoryUse().allocations;

            checkAgainst(expected["embeddings"], type, model.embed(filesOf(expected)));
            CHECK(model.embeddingSize() == expected["embeddings"]["values"][0].size());
            if (expected.contains("logits")) {
                checkAgainst(expected["logits"], type, rowsOf(model.classify(filesOf(expected))));
            } else {
                CHECK_REFUSED(model.classify(filesOf(expected)), std::invalid_argument, "has no classifier");
            }
            CHECK(context->getMemoryUse().deviceBytes == planned.total());
            CHECK(context->getMemoryUse().allocations == allocations);
        }
    }
}

TEMPLATE_TEST_CASE("DINOv2 is quantized with its layer scales, and ResNet refuses to be", "[vision][families]", Cpu,
                   Cuda) {
    const auto context = contextOn(TestType::id);
    const json expected = expectedOf("dinov2");
    const ImageClassifierOptions options{.model = {.batch = 2, .quantization = Quantization::Fp8}, .threads = 1};
    ImageClassifier model{*context, folderOf("dinov2"), options};
    checkCosines(model.embed(filesOf(expected)), expected["embeddings"]["values"], 0.995);
    CHECK_REFUSED(ImageClassifier(*context, folderOf("resnet"), options), std::invalid_argument, "have no fp8");
}

TEST_CASE("Embedding names a bad file, or damaged weights, and goes on", "[vision][families]") {
    const auto context = contextOn(Cpu::id);
    const json expected = expectedOf("resnet");
    const TemporaryFolder folder{folderOf("resnet")};
    std::vector<fs::path> files = filesOf(expected);
    files.insert(files.begin() + 1, folder / "config.json");
    const ImageClassifierOptions options{.model = {.type = DType::F32}, .threads = 1};
    ImageClassifier model{*context, folder.path(), options};
    CHECK_REFUSED(model.embed(files), BatchError, "config.json: expected a JPEG");
    Rows rows;
    model.embed(files, [&](ImageResult result) {
        CHECK(result.error.empty() == (result.index != 1));
        if (result.error.empty()) rows.push_back(std::move(result.embedding));
    });
    checkAgainst(expected["embeddings"], DType::F32, rows);

    HostWeights weights{SafeTensors{folder.path()}};
    const std::string variance = "resnet.embedder.embedder.normalization.running_var";
    weights.remove(variance);
    weights.add(variance, DType::F32, {16}, std::vector<double>(16, -1));
    SafeTensors::write(folder / "model.safetensors", weights);
    CHECK_REFUSED(ImageClassifier(*context, folder.path(), options).embed(filesOf(expected)), BatchError, "not finite");
}

TEST_CASE("An image's size is the configuration's, or else the preprocessor's", "[vision][families]") {
    const auto sizeIn = [](const ModelConfig& model) {
        const ImageShape image = model.spec().imageEncoder.value().image;
        return std::pair{image.height, image.width};
    };
    const TemporaryFolder folder{folderOf("dinov2")};
    CHECK(sizeIn(ModelConfig::read(folder.path())) == std::pair{28, 36});
    CHECK(ModelConfig::read(folder.path()).contextLimit == 1 + 4 * 5);
    fs::remove(folder / "preprocessor_config.json");
    CHECK(sizeIn(ModelConfig::read(folder.path())) == std::pair{49, 49});
    CHECK(sizeIn(ModelConfig::fromJson(R"({"model_type": "resnet"})")) == std::pair{224, 224});
    CHECK(sizeIn(ModelConfig::fromJson(R"({"model_type": "resnet", "input_size": [64, 96]})")) == std::pair{64, 96});

    const auto refuses = [&](const std::string& members, const std::string& words) {
        writeFile(folder / "preprocessor_config.json",
                  R"({"image_processor_type": "ConvNextImageProcessor", "size": 32, )" + members + "}");
        CHECK_REFUSED(ModelConfig::read(folder.path()), std::runtime_error, words);
    };
    refuses(R"("crop_pct": 0)", "crop_pct");
    refuses(R"("size": [32, 32])", "a shortest edge");
    refuses(R"("do_center_crop": true, "crop_size": 16)", "do_center_crop");
    refuses(R"("size": 6)", "patch_size");
}

TEST_CASE("An image model's settings are followed or refused by name", "[vision][families]") {
    const auto refuses = [](const std::string& type, const std::string& members, const std::string& words) {
        CHECK_REFUSED(ModelConfig::fromJson(R"({"model_type": ")" + type + "\", " + members + "}"), std::runtime_error,
                      words);
    };
    refuses("resnet", R"("layer_type": "preactivation")", "layer_type");
    refuses("resnet", R"("depths": [2, 2])", "one for each of hidden_sizes");
    refuses("resnet", R"("depths": [], "hidden_sizes": [])", "depths");
    refuses("resnet", R"("depths": [4096, 1, 1, 1])", "4096 in all");
    refuses("resnet", R"("hidden_sizes": [3, 8, 8, 8])", "hidden_sizes");
    refuses("resnet", R"("architectures": ["ResNetBackbone"])", "ResNetBackbone");
    refuses("dinov2", R"("image_size": [224, 448])", "as many patches down as across");
    refuses("dinov2", R"("head_dim": 32)", "head_dim");
    refuses("dinov2", R"("mlp_ratio": 0)", "mlp_ratio");
}

TEMPLATE_TEST_CASE("ResNet-50 and DINOv2-small agree with transformers", "[vision][families][real]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    for (const char* const name : {"resnet-50.json", "dinov2-small.json"}) {
        const json expected = json::parse(readFile(folderOf("Learnt") / name));
        fs::path folder;
        try {
            folder = findModelFolder(expected["model"].get<std::string>());
        } catch (const std::runtime_error& error) {
            SKIP(error.what());
        }
        for (const auto& [type, leastCosine] : {std::pair{DType::F32, 0.9999}, {DType::F16, 0.999}}) {
            CAPTURE(name, toString(type));
            ImageClassifier model{*context, folder, {.model = {.type = type, .batch = 2}}};
            checkCosines(model.embed(filesOf(expected)), expected["embeddings"], leastCosine);
            if (!expected.contains("top") || type != DType::F32) continue;
            const std::vector<Classification> answers = model.classify(filesOf(expected));
            for (std::size_t i = 0; i < answers.size(); ++i) CHECK(json(answers[i].top(5)) == expected["top"][i]);
        }
    }
}
