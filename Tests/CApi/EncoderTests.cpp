// Encoders through keel.h.

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "CApi/Handles.h"
#include "Support/Files.h"

import Keel.Test;

using namespace keel;
using namespace keel::test;
using nlohmann::json;

namespace {

struct Encoder {
    Encoder(const std::string& name, DeviceId device, std::int64_t context = 0)
        : folder(sourcePath("Tests/Data/Models/" + name)) {
        contextOn(device);
        const KeelModelOptions options{.size = sizeof options, .weights = "fp32", .context = context, .sequences = 2};
        REQUIRE_OK(keelModelLoad(folder.c_str(), toString(device).c_str(), &options, model.reset()));
    }

    /// The strings last as long as this does.
    std::vector<const char*> texts(const char* key) const {
        std::vector<const char*> list;
        for (const json& text : expected[key]) list.push_back(text.get_ref<const std::string&>().c_str());
        return list;
    }

    std::string folder;
    json expected = json::parse(readFile(folder + "/expected.json"));
    Handle<KeelModel, keelModelDestroy> model;
};

void checkRows(const Returned<float>& found, const json& wanted) {
    REQUIRE(found.size == wanted.size() * wanted[0].size());
    const float* next = found.data;
    int wrong = 0;
    for (const json& row : wanted) {
        for (const double value : row) wrong += std::abs(*next++ - value) < 2e-5 ? 0 : 1;
    }
    CHECK(wrong == 0);
}

}  // namespace

TEMPLATE_TEST_CASE("keel.h embeds texts, and cuts them only when asked", "[capi]", Cpu, Cuda) {
    const Encoder bert{"bert", TestType::id, 20};
    const std::vector<const char*> texts = bert.texts("texts");
    Returned<float> vectors;
    CHECK_FAILS(keelModelEmbed(bert.model, texts.data(), nullptr, texts.size(), 0, &vectors.data, &vectors.size),
                KEEL_INVALID_ARGUMENT, "past the context of 20");
    REQUIRE_OK(
        keelModelEmbed(bert.model, texts.data(), nullptr, texts.size(), KEEL_TRUNCATE, &vectors.data, &vectors.size));
    checkRows(vectors, bert.expected["variants"]["short"]["values"]);

    const char* const longer = "AB and more";
    const std::size_t size = 2;
    Returned<float> one;
    REQUIRE_OK(keelModelEmbed(bert.model, &longer, &size, 1, 0, &one.data, &one.size));
    checkRows(one, json::array({bert.expected["values"][3]}));
}

TEMPLATE_TEST_CASE("keel.h classifies texts and pairs", "[capi]", Cpu, Cuda) {
    const Encoder bert{"bert-classifier", TestType::id};
    const std::vector<const char*> texts = bert.texts("texts");
    Returned<float> probabilities;
    REQUIRE_OK(keelModelClassifyTexts(bert.model, texts.data(), nullptr, nullptr, nullptr, texts.size(), 0,
                                      &probabilities.data, &probabilities.size));
    checkRows(probabilities, bert.expected["probabilities"]);

    const std::vector<const char*> passages = bert.texts("passages");
    const std::vector queries(passages.size(), bert.texts("query").front());
    Returned<float> logits;
    REQUIRE_OK(keelModelClassifyTexts(bert.model, queries.data(), nullptr, passages.data(), nullptr, passages.size(),
                                      KEEL_LOGITS, &logits.data, &logits.size));
    checkRows(logits, bert.expected["values"]);

    const char* name = nullptr;
    CHECK(keelModelGetLabelCount(bert.model) == 11);
    REQUIRE_OK(keelModelGetLabel(bert.model, 10, &name));
    CHECK(std::string{name} == "class 10");
    CHECK_FAILS(keelModelGetLabel(bert.model, 11, &name), KEEL_INVALID_ARGUMENT, "no label 11");
}

TEMPLATE_TEST_CASE("keel.h classifies images from files and from memory", "[capi]", Cpu, Cuda) {
    const Encoder vit{"vit", TestType::id};
    const std::filesystem::path file = sourcePath("Tests/Data/Vision/wide.jpg");
    const auto context = contextOn(TestType::id);
    const json expected = json::array(
        {ImageClassifier{*context, vit.folder, {.model = {.type = DType::F32}}}.classify({&file, 1}).at(0).logits});

    const char* path = file.c_str();
    Returned<float> fromFile;
    REQUIRE_OK(keelModelClassifyFiles(vit.model, &path, 1, KEEL_LOGITS, &fromFile.data, &fromFile.size));
    checkRows(fromFile, expected);

    const std::string bytes = readFile(file);
    const void* const image = bytes.data();
    std::size_t size = 100;
    Returned<float> fromMemory;
    CHECK(keelModelClassifyImages(vit.model, &image, &size, 1, 0, &fromMemory.data, &fromMemory.size) ==
          KEEL_BATCH_FAILED);
    size = bytes.size();
    REQUIRE_OK(keelModelClassifyImages(vit.model, &image, &size, 1, KEEL_LOGITS, &fromMemory.data, &fromMemory.size));
    checkRows(fromMemory, expected);

    // The callback ends the call before the last.
    const std::vector paths{"absent.png", path, path};
    json heard;
    const auto onResult = [](void* user, std::size_t index, const float* row, std::size_t size, const char* error) {
        json& list = *static_cast<json*>(user);
        list.push_back(error != nullptr ? json(error) : json(std::vector(row, row + size)));
        return index == 0 ? 1 : 0;
    };
    REQUIRE_OK(keelModelClassifyEachFile(vit.model, paths.data(), paths.size(), KEEL_LOGITS, onResult, &heard));
    REQUIRE(heard.size() == 2);
    CHECK(heard[0].get<std::string>().starts_with("absent.png: no such file"));
    checkRows(fromFile, json::array({heard[1]}));
}

TEMPLATE_TEST_CASE("keel.h embeds images from files and from memory", "[capi]", Cpu, Cuda) {
    const Encoder dinov2{"dinov2", TestType::id};
    const std::filesystem::path file = sourcePath("Tests/Data") / dinov2.texts("images").front();
    const json expected = json::array({dinov2.expected["embeddings"]["values"][0]});
    const std::vector paths{file.c_str(), "absent.png"};
    Returned<float> fromFile;
    CHECK_FAILS(keelModelClassifyFiles(dinov2.model, paths.data(), 1, 0, &fromFile.data, &fromFile.size),
                KEEL_INVALID_ARGUMENT, "has no classifier");
    CHECK_FAILS(keelModelEmbedFiles(dinov2.model, paths.data(), 2, 0, &fromFile.data, &fromFile.size),
                KEEL_BATCH_FAILED, "absent.png");
    REQUIRE_OK(keelModelEmbedFiles(dinov2.model, paths.data(), 1, 0, &fromFile.data, &fromFile.size));
    checkRows(fromFile, expected);

    const std::string bytes = readFile(file);
    const void* const image = bytes.data();
    const std::size_t size = bytes.size();
    Returned<float> fromMemory;
    REQUIRE_OK(keelModelEmbedImages(dinov2.model, &image, &size, 1, 0, &fromMemory.data, &fromMemory.size));
    checkRows(fromMemory, expected);

    json heard;
    const auto onResult = [](void* user, std::size_t, const float* row, std::size_t width, const char* error) {
        static_cast<json*>(user)->push_back(error != nullptr ? json(error) : json(std::vector(row, row + width)));
        return 1;
    };
    REQUIRE_OK(keelModelEmbedEachFile(dinov2.model, paths.data(), paths.size(), 0, onResult, &heard));
    checkRows(fromFile, json::array({heard.at(0)}));
    CHECK(heard.at(1).get<std::string>().starts_with("absent.png: no such file"));
}

TEST_CASE("keel.h bounds an image model's memory, and states it", "[capi]") {
    const std::filesystem::path folder = sourcePath("Tests/Data/Models/vit");
    KeelModelOptions options{.size = sizeof options, .imageMemory = 1000};
    KeelFootprint footprint = KEEL_INIT(KeelFootprint);
    REQUIRE_OK(keelModelFootprint(folder.c_str(), "h100", &options, &footprint));
    CHECK(footprint.images == 1000);
    CHECK(footprint.hostImages == 1000);
    KeelModel* model = nullptr;
    CHECK_FAILS(keelModelLoad(folder.c_str(), "cpu", &options, &model), KEEL_OUT_OF_MEMORY, "imageMemory");
    CHECK_FAILS(keelModelLoad(sourcePath("Tests/Data/Models/bert").c_str(), "cpu", &options, &model),
                KEEL_INVALID_ARGUMENT, "only an image model");

    options.size = offsetof(KeelModelOptions, imageMemory);  // As a caller of the first release has it.
    REQUIRE_OK(keelModelFootprint(folder.c_str(), "cpu", &options, &footprint));
    CHECK(footprint.images == 1 << 30);
    CHECK(footprint.peak >= footprint.total + footprint.images);
}

TEST_CASE("keel.h refuses a call that does not suit the model", "[capi]") {
    const Encoder bert{"bert", Cpu::id};
    const char* const missing = nullptr;
    const std::int32_t id = 1;
    Returned<float> out;
    CHECK_FAILS(keelModelScore(bert.model, &id, 1, &out.data, &out.size), KEEL_INVALID_ARGUMENT,
                "a bert model cannot score");
    CHECK_FAILS(keelModelClassifyFiles(bert.model, nullptr, 0, 0, &out.data, &out.size), KEEL_INVALID_ARGUMENT,
                "cannot classify images");
    CHECK_FAILS(keelModelEmbed(bert.model, &missing, nullptr, 1, 0, &out.data, &out.size), KEEL_INVALID_ARGUMENT,
                "'texts[0]' is null");
    CHECK_FAILS(keelModelEmbed(bert.model, nullptr, nullptr, 0, KEEL_LOGITS, &out.data, &out.size),
                KEEL_INVALID_ARGUMENT, "flags 0x10");

    KeelFootprint footprint = KEEL_INIT(KeelFootprint);
    REQUIRE_OK(keelModelFootprint(bert.folder.c_str(), "h100", nullptr, &footprint));
    CHECK(footprint.total == TextEncoder::footprint(DeviceSpec::named("h100"), ModelConfig::read(bert.folder)).total());
}

TEST_CASE("keel.h takes prompts and dimensions, and gives each token's vector", "[capi]") {
    const Encoder encoder{"Text/gemma3-embedder", DeviceId::cpu()};
    const std::vector texts = encoder.texts("texts");
    const KeelTextOptions named{.size = sizeof named, .promptName = "query"};
    const KeelTextOptions given{.size = sizeof given, .prompt = "Zoë: "};
    const KeelTextOptions cut{.size = sizeof cut, .dimensions = 5, .unitLength = 1};
    for (const auto& [options, call] : {std::pair{&named, 0}, {&given, 1}, {&cut, 3}}) {
        Returned<float> vectors;
        REQUIRE_OK(keelModelEmbedTexts(encoder.model, texts.data(), nullptr, texts.size(), options, &vectors.data,
                                       &vectors.size));
        checkRows(vectors, encoder.expected["calls"][call]["values"]);
    }

    const json& tokens = encoder.expected["tokens"];
    const char* const text = tokens["text"].get_ref<const std::string&>().c_str();
    Returned<float> vectors;
    Returned<KeelTextToken> places;
    CHECK_FAILS(keelModelEmbedTokens(encoder.model, &text, nullptr, 1, &cut, &vectors.data, &vectors.size, &places.data,
                                     &places.size),
                KEEL_INVALID_ARGUMENT, "whole text");
    REQUIRE_OK(keelModelEmbedTokens(encoder.model, &text, nullptr, 1, nullptr, &vectors.data, &vectors.size,
                                    &places.data, &places.size));
    checkRows(vectors, tokens["values"]);
    REQUIRE(places.size == tokens["ids"].size());
    for (std::size_t i = 0; i < places.size; ++i) CHECK(places.data[i].id == tokens["ids"][i].get<int>());
    CHECK(places.data[places.size - 2].place.end == std::string{text}.size());
}

TEST_CASE("keel.h finds entities", "[capi]") {
    const Encoder encoder{"Text/distilbert-tokens", DeviceId::cpu()};
    const std::vector texts = encoder.texts("texts");
    Returned<KeelEntity> found;
    const auto find = [&](const char* aggregation) {
        return keelModelFindEntities(encoder.model, texts.data(), nullptr, texts.size(), nullptr, aggregation,
                                     &found.data, &found.size);
    };
    CHECK_FAILS(find("most"), KEEL_INVALID_ARGUMENT, "unknown aggregation");
    REQUIRE_OK(find(nullptr));
    std::size_t next = 0;
    for (std::size_t text = 0; text < texts.size(); ++text) {
        for (const json& wanted : encoder.expected["entities"]["simple"][text]) {
            REQUIRE(next < found.size);
            const auto& [place, label, score] = found.data[next++];
            CHECK(place.text == text);
            CHECK(label == wanted[0].get<std::string>());
            CHECK(std::abs(score - wanted[1].get<float>()) < 1e-5);
            if (text == 0) CHECK(TextRange{place.begin, place.end} == TextRange{wanted[2], wanted[3]});  // It is ASCII.
        }
    }
    CHECK(next == found.size);
}
