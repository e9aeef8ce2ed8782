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

#include "Photographs.h"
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

template <class Images>
std::vector<ImageResult> resultsOf(ImageClassifier& classifier, const Images& images) {
    std::vector<ImageResult> results;
    classifier.classify(images, [&](ImageResult result) {
        CHECK(result.index == results.size());
        CHECK(result.classification.has_value() == result.error.empty());
        results.push_back(std::move(result));
    });
    return results;
}

void checkClose(const ImageResult& found, const auto& logits, double tolerance = 1e-4) {
    CAPTURE(found.index, found.name, found.error);
    const std::vector<float>& row = found.classification.value().logits;
    REQUIRE(row.size() == logits.size());
    for (std::size_t k = 0; k < row.size(); ++k) CHECK(std::abs(row[k] - logits[k]) <= tolerance);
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
    CHECK(blameOf(moved, encoded).first ==
          "image 4: expected a JPEG, PNG, WebP, BMP, GIF or TIFF image, and found an empty file");
}

TEST_CASE("ViT's embedding is what its classifier starts from", "[vision]") {
    const auto context = contextOn(Cpu::id);
    const Classified known;
    ImageClassifier classifier{*context, known.folder.path(), {.model = {.type = DType::F32}, .threads = 1}};
    const SafeTensors stored{known.folder.path()};
    const auto valuesOf = [&](const std::string& name) {
        const auto [type, shape, byteFormat] = stored.describe(name);
        std::vector<std::byte> bytes(shape.elements() * sizeOf(type));
        stored.read(name, 0, bytes);
        return decode(type, bytes);
    };
    const std::vector<double> weight = valuesOf("classifier.weight");
    std::vector<double> logits = valuesOf("classifier.bias");
    const std::vector<float> embedding = classifier.embed(known.files).at(0);
    for (std::size_t i = 0; i < weight.size(); ++i)
        logits.at(i / embedding.size()) += weight[i] * embedding[i % embedding.size()];
    for (std::size_t i = 0; i < logits.size(); ++i) CHECK(std::abs(logits[i] - known.logits[0][i]) <= 1e-4);
}

TEMPLATE_TEST_CASE("A classifier names a bad file, and then goes on", "[vision]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const Classified known;
    writeFile(known.folder / "moving.jpg", "GIF89a");
    const std::string whole = readFile(known.files[0]);
    writeFile(known.folder / "cut.jpg", whole.substr(0, whole.size() - 100));
    ImageClassifier classifier{
        *context, known.folder.path(), {.model = {.type = DType::F32, .batch = 2}, .threads = 2}};

    for (const auto& [name, words] : {std::pair{"moving.jpg", ": cannot decode the GIF: the file ends early"},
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

TEMPLATE_TEST_CASE("Each bad image is reported by itself, and the rest get their results", "[vision]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const Classified known;
    const std::string whole = readFile(known.files[0]);
    writeFile(known.folder / "cut.jpg", whole.substr(0, whole.size() - 100));
    writeFile(known.folder / "page.jpg", "<html>");
    const std::vector<std::pair<std::string, std::string>> bad{
        {"cut.jpg", "Premature end"}, {"page.jpg", "found HTML"}, {"absent.jpg", "no such file"}};
    ImageClassifier classifier{
        *context, known.folder.path(), {.model = {.type = DType::F32, .batch = 8}, .threads = 2}};

    for (const std::size_t period : {1, 2, 5, 13}) {
        std::vector<fs::path> files(70);
        for (std::size_t i = 0; i < files.size(); ++i) {
            files[i] = i % period == 0 ? known.folder / bad[i % 3].first : known.files[i % known.files.size()];
        }
        const std::vector<ImageResult> results = resultsOf(classifier, files);
        REQUIRE(results.size() == files.size());
        for (const ImageResult& result : results) {
            const std::size_t i = result.index;
            CHECK(result.name == files[i]);
            if (i % period != 0) {
                checkClose(result, known.logits[i % known.files.size()]);
                continue;
            }
            CHECK_THAT(result.error, Catch::Matchers::StartsWith(result.name + ": ") &&
                                         Catch::Matchers::ContainsSubstring(bad[i % 3].second));
            CHECK_FALSE(result.isTooLarge);
        }
    }
}

TEMPLATE_TEST_CASE("Results come while a source lasts, until the callback throws", "[vision]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const Classified known;
    ImageClassifier classifier{
        *context, known.folder.path(), {.model = {.type = DType::F32, .batch = 2}, .threads = 2}};
    for (const fs::path& file : {known.files[0], known.folder / "absent.jpg"}) {
        std::size_t asked = 0;
        const auto endless = [&] {
            ++asked;
            return file;
        };
        const auto onResult = [&](const ImageResult& result) {
            CHECK(asked <= result.index + 8);
            if (result.index == 50) throw std::out_of_range("enough");
        };
        CHECK_THROWS_AS(classifier.classify(endless, onResult), std::out_of_range);
        known.check(classifier.classify(known.files), known.files.size());
    }
    CHECK_REFUSED(classifier.classify(known.files, nullptr), std::invalid_argument, "expected a callback");
}

TEMPLATE_TEST_CASE("Large pictures go fewer at a time, within the stated memory", "[vision]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const Classified known;
    constexpr std::size_t bound = 8 << 20;
    const bool onGpu = TestType::id.type == DeviceType::Cuda;
    ImageClassifierOptions options{.model = {.type = DType::F32, .batch = 8}, .threads = 2};
    ImageClassifier roomy{*context, known.folder.path(), options};
    options.imageMemory = bound;
    if (onGpu) options.deviceBytesCap = 128 << 20;  // Its context's workspace alone is more than the bound.
    ImageClassifier classifier{*context, known.folder.path(), options};
    CHECK(classifier.footprint() == ImageClassifier::footprint(context->getSpec(), classifier.config(), options));

    const auto write = [&](const char* name, const std::string& contents) {
        writeFile(known.folder / name, contents);
        return known.folder / name;
    };
    const fs::path medium = write("medium.jpg", bench::makePhotograph(1, {640, 480}));
    const fs::path large = write("large.jpg", bench::makePhotograph(2, {1400, 1000}));
    const fs::path longFile = write("long.jpg", readFile(medium) + std::string(bound / 2, '\0'));
    const fs::path huge = write("huge.jpg", bench::makePhotograph(3, {2000, 1500}));
    const fs::path endless = write("endless.jpg", readFile(medium) + std::string(bound, '\0'));
    std::vector files(12, medium);
    files.insert(files.begin() + 3, {large, huge, known.files[0], longFile, endless, large});

    const std::vector<Classification> expected = roomy.classify(files);
    std::size_t count = 0;
    classifier.classify(files, [&](const ImageResult& result) {
        CHECK(result.index == count++);
        CHECK(classifier.pipelineMemory().hostBytes <= bound);
        CHECK(result.isTooLarge == (result.name == huge || result.name == endless));
        if (!result.isTooLarge) return checkClose(result, expected[result.index].logits, 1e-4);
        CHECK_THAT(result.error, Catch::Matchers::StartsWith(result.name) &&
                                     Catch::Matchers::EndsWith("than the 8.00 MiB that imageMemory allows"));
    });
    CHECK(count == files.size());
    CHECK_REFUSED(classifier.classify(files), OutOfMemory, "huge.jpg: decoding it takes more memory");
    known.check(classifier.classify(known.files), known.files.size());
}

TEST_CASE("A classifier's footprint has its images' memory, with no device", "[vision]") {
    const ModelConfig model = ModelConfig::read(sourcePath("Tests/Data/Models/vit"));
    const DeviceSpec card = DeviceSpec::named("h100");
    const Footprint network = ImageEncoder::footprint(card, model);
    const Footprint usual = ImageClassifier::footprint(card, model);
    CHECK(usual.total() == network.total());
    CHECK(usual.peak() == network.peak() + (1 << 30));
    CHECK(usual.hostImages == 1 << 30);
    const Footprint capped = ImageClassifier::footprint(card, model, {.hostBytesCap = 7, .imageMemory = 9});
    CHECK(capped.images == 9);
    CHECK(capped.hostImages == 7);
    const Footprint onCpu = ImageClassifier::footprint(describeDevice(Cpu::id), model, {.imageMemory = 9});
    CHECK(onCpu.images == 9);
    CHECK(onCpu.hostImages == 0);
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
    SECTION("an image that is over the cap") {
        ImageClassifier classifier{*context, known.folder.path(), {.threads = 1, .hostBytesCap = (1 << 20) + 5000}};
        CHECK_REFUSED(classifier.classify(known.files), OutOfMemory, "that hostBytesCap allows");
    }
    SECTION("too little memory for any") {
        CHECK_REFUSED((ImageClassifier{*context, known.folder.path(), {.imageMemory = 1000}}), OutOfMemory,
                      "more memory than the 1000 B that imageMemory allows");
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
