#include <algorithm>
#include <cmath>
#include <cstddef>
#include <filesystem>
#include <limits>
#include <nlohmann/json.hpp>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "Support/Caps.h"
#include "Support/Checks.h"
#include "Support/Files.h"

#if KEEL_HAS_CUDA
#include <cuda_runtime.h>
#endif

import Keel.Test;

using namespace keel;
using namespace keel::test;

namespace {

namespace fs = std::filesystem;

/// The tiny ViT with a preprocessor, some images, and transformers' logits for them.
struct Classified {
    TemporaryFolder folder{sourcePath("Tests/Data/Models/vit")};
    std::vector<fs::path> files;
    std::vector<std::vector<double>> logits;

    Classified() {
        preprocessWith(readFile(sourcePath("Tests/Data/Vision/preprocessor_config.json")));
        for (const nlohmann::json& entry :
             nlohmann::json::parse(readFile(sourcePath("Tests/Data/Vision/logits.json")))) {
            files.push_back(sourcePath("Tests/Data") / entry["image"].get<std::string>());
            logits.push_back(entry["logits"].get<std::vector<double>>());
        }
    }

    void preprocessWith(const std::string& settings) const { writeFile(folder / "preprocessor_config.json", settings); }

    /// The results are for the first of the files.
    void check(const std::vector<Classification>& found, std::size_t count, double tolerance = 1e-4) const {
        REQUIRE(found.size() == count);
        for (std::size_t i = 0; i < count; ++i) {
            INFO(files[i]);
            REQUIRE(found[i].logits.size() == logits[i].size());
            for (std::size_t k = 0; k < logits[i].size(); ++k)
                CHECK(std::abs(found[i].logits[k] - logits[i][k]) <= tolerance);
        }
    }
};

/// The message and the index of the image that a call blames.
template <class Images>
std::pair<std::string, std::optional<std::size_t>> blameOf(ImageClassifier& classifier, const Images& images) try {
    classifier.classify(images);
    return {};
} catch (const BatchError& error) {
    return {error.what(), error.sample()};
}

}  // namespace

TEMPLATE_TEST_CASE("Image files get transformers' logits, in batches of any size", "[vision]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const Classified known;
    ImageClassifier classifier{
        *context, known.folder.path(), {.model = {.type = DType::F32, .batch = 3}, .threads = 2}};
    const std::size_t allocations = context->getMemoryUse().allocations;
    for (std::size_t count = 0; count <= known.files.size(); ++count) {
        known.check(classifier.classify(std::span{known.files}.first(count)), count);
    }
    CHECK(context->getMemoryUse().allocations == allocations);

    std::vector<std::string> contents(known.files.size());
    std::ranges::transform(known.files, contents.begin(), readFile);
    std::vector<std::span<const std::byte>> encoded(contents.size());
    for (std::size_t i = 0; i < encoded.size(); ++i) encoded[i] = std::as_bytes(std::span{contents[i]});
    ImageClassifier moved = std::move(classifier);
    known.check(moved.classify(encoded), encoded.size());
    encoded[4] = {};
    CHECK(blameOf(moved, encoded).first == "image 4: expected a JPEG or PNG image, and found an empty file");
}

TEMPLATE_TEST_CASE("A classifier names a bad file, and then goes on", "[vision]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const Classified known;
    writeFile(known.folder / "moving.jpg", "GIF89a");
    const std::string whole = readFile(known.files[0]);
    writeFile(known.folder / "cut.jpg", whole.substr(0, whole.size() - 100));
    ImageClassifier classifier{
        *context, known.folder.path(), {.model = {.type = DType::F32, .batch = 2}, .threads = 2}};

    for (const auto& [name, words] : {std::pair{"moving.jpg", ": expected a JPEG or PNG image, and found a GIF"},
                                      {"cut.jpg", ": "},
                                      {"absent.jpg", ": no such file"},
                                      {".", ": is a folder"}}) {
        for (const std::size_t place : {0, 3, 6, 10}) {
            std::vector<fs::path> files{known.files.rbegin(), known.files.rend()};
            files[place] = known.folder / name;
            const auto [message, sample] = blameOf(classifier, files);
            CHECK_THAT(message, Catch::Matchers::StartsWith(files[place].string() + words));
            CHECK(sample == place);
            known.check(classifier.classify(std::span{known.files}.first(3)), 3);
        }
    }
}

TEMPLATE_TEST_CASE("A classifier lives in the caller's memory, in 16 bits", "[vision]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const Classified known;
    ImageEncoderOptions options{.type = DType::F16, .batch = 4};
    const Footprint footprint =
        ImageEncoder::footprint(context->getSpec(), ModelConfig::read(known.folder.path()), options);
    const Buffer memory = context->allocate(footprint.networkBytes());
    options.memory = {memory.data(), memory.size()};
    const std::size_t before = context->getMemoryUse().deviceBytes;

    ImageClassifier classifier{*context, known.folder.path(), {.model = options, .threads = 1}};
    known.check(classifier.classify(known.files), known.files.size(), 0.03);
    CHECK(classifier.footprint().networkBytes() == memory.size());
    CHECK(context->getMemoryUse().deviceBytes == before);
    CHECK(classifier.pipelineMemory().hostBytes > 0);
}

#if KEEL_HAS_CUDA
TEST_CASE("A classifier runs on the caller's stream", "[vision][cuda]") {
    contextOn(Cuda::id);
    const Classified known;
    CudaExecutionContext context{Cuda::id, cudaStreamPerThread};
    ImageClassifier classifier{context, known.folder.path(), {.model = {.type = DType::F32, .batch = 2}}};
    known.check(classifier.classify(known.files), known.files.size());
}
#endif

TEST_CASE("A classifier refuses what cannot give an answer", "[vision]") {
    const auto context = contextOn(Cpu::id);
    const Classified known;
    CHECK_REFUSED((ImageClassifier{*context, sourcePath("Tests/Data/Models/llama")}), std::invalid_argument, "llama");

    SECTION("an image that preprocessing leaves at another size") {
        known.preprocessWith(R"({"size": {"shortest_edge": 24}})");
        ImageClassifier classifier{*context, known.folder.path()};
        CHECK_REFUSED(classifier.classify(known.files), BatchError,
                      "wide.jpg: the folder's preprocessing leaves it a height of 24 and a width of 39");
    }
    SECTION("a file that is too large to be an image") {
        const std::vector film{known.folder / "film.jpg"};
        writeFile(film[0], "");
        resize_file(film[0], (1 << 30) + 1);
        ImageClassifier classifier{*context, known.folder.path()};
        const Caps caps;
        CHECK_REFUSED(classifier.classify(film), BatchError,
                      "film.jpg: the limit is 1073741824 bytes in an image file");
    }
    SECTION("a batch that is over the cap") {
        ImageClassifier classifier{*context, known.folder.path(), {.threads = 1, .hostBytesCap = (1 << 20) + 50'000}};
        CHECK_THROWS_AS(classifier.classify(known.files), OutOfMemory);
    }
    SECTION("logits that are not finite") {
        HostWeights weights{SafeTensors{known.folder.path()}};
        const std::vector bias(known.logits[0].size(), std::numeric_limits<double>::infinity());
        weights.remove("classifier.bias");
        weights.add("classifier.bias", DType::F32, {std::ssize(bias)}, bias);
        SafeTensors::write(known.folder / "model.safetensors", weights);
        ImageClassifier classifier{*context, known.folder.path()};
        CHECK_THAT(blameOf(classifier, known.files).first, Catch::Matchers::StartsWith(known.files[0].string()) &&
                                                               Catch::Matchers::ContainsSubstring("finite"));
    }
}
