// The text families against what transformers and sentence-transformers gave for the same folders.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <nlohmann/json.hpp>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "Formats/Editing.h"
#include "Support/Checks.h"
#include "Support/Files.h"

#include "Models/Agreement.h"

using namespace keel;
using namespace keel::test;

namespace {

using nlohmann::json;
using Texts = std::vector<std::string>;

const TextEncoderOptions exact{.type = DType::F32};

std::filesystem::path folderOf(const std::string& name) {
    return sourcePath("Tests/Data/Models/Text/" + name);
}

json expectedOf(const std::string& name) {
    return json::parse(readFile(folderOf(name) / "expected.json"));
}

/// Each file is given whole, or as a merge patch.
void change(const TemporaryFolder& folder, const json& files) {
    for (const auto& [file, patch] : files.items())
        writeFile(folder / file, patchJson(readFile(folder / file), patch.dump()));
}

Rows resultsOf(TextEncoder& encoder, const Texts& texts) {
    return encoder.config().labels.empty() ? encoder.embed(texts) : rowsOf(encoder.classify(texts));
}

Rows vectorsOf(const std::vector<TokenVector>& tokens) {
    Rows rows(tokens.size());
    std::ranges::transform(tokens, rows.begin(), &TokenVector::vector);
    return rows;
}

/// Of text that is UTF-8.
std::size_t charactersIn(const std::string& text, std::size_t bytes) {
    return std::ranges::count_if(text.substr(0, bytes), [](char byte) { return (byte & 0xC0) != 0x80; });
}

void checkPlace(const std::string& text, const TextPlace& place, const json& start, const json& end) {
    CHECK(place.characters == TextRange{start, end});
    CHECK(TextRange{charactersIn(text, place.bytes.begin), charactersIn(text, place.bytes.end)} == place.characters);
}

auto everyModel() {
    return Catch::Generators::values<std::string>({"roberta", "xlm-roberta", "distilbert", "mpnet", "modernbert",
                                                   "qwen3", "gpt2", "qwen3-embedder", "gemma3-embedder"});
}

}  // namespace

TEMPLATE_TEST_CASE("Each text family agrees with its reference, in exactly its footprint", "[models][encoder]", Cpu,
                   Cuda) {
    const std::string name = GENERATE(everyModel());
    const json expected = expectedOf(name);
    for (const DType type : allTypes) {
        CAPTURE(name, toString(type));
        const auto context = contextOn(TestType::id);
        const TextEncoderOptions options{.type = type, .chunk = type == DType::F32 ? 300 : 1024};
        const Footprint planned =
            TextEncoder::footprint(context->getSpec(), ModelConfig::read(folderOf(name)), options);
        TextEncoder encoder{*context, folderOf(name), options};
        checkAgainst(expected, type, resultsOf(encoder, expected["texts"]));
        CHECK(context->getMemoryUse().deviceBytes == planned.total());
        CHECK(context->getMemoryUse().peakDeviceBytes <= planned.peak());

        if (type != DType::F32 || !expected.contains("pair")) continue;
        const json& pair = expected["pair"];
        checkAgainst(pair, type, rowsOf(encoder.classify(std::vector{TextPair{pair["texts"][0], pair["texts"][1]}})));
    }
}

TEMPLATE_TEST_CASE("Each option of a text family changes the result as in its reference", "[models][encoder]", Cpu,
                   Cuda) {
    const auto context = contextOn(TestType::id);
    const std::string name = GENERATE(everyModel());
    const json expected = expectedOf(name);
    for (const json& variant : expected["variants"]) {
        CAPTURE(name, variant["files"].dump());
        const TemporaryFolder folder{folderOf(name)};
        change(folder, variant["files"]);
        TextEncoder encoder{*context, folder.path(), exact};
        checkAgainst(variant, DType::F32, resultsOf(encoder, expected["texts"]));
    }
}

TEMPLATE_TEST_CASE("Each token has its vector and its place", "[models][encoder]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const std::string name = GENERATE(everyModel());
    const json expected = expectedOf(name)["tokens"];
    const Texts texts(40, expected["text"]);  // Several passes.
    for (const DType type : allTypes) {
        CAPTURE(name, toString(type));
        const auto found = TextEncoder{*context, folderOf(name), {.type = type, .chunk = 300}}.embedTokens(texts);
        REQUIRE(found.size() == texts.size());
        const std::vector<TokenVector>& tokens = found.back();
        REQUIRE(tokens.size() == expected["ids"].size());
        for (std::size_t i = 0; i < tokens.size(); ++i) {
            CHECK(tokens[i].id == expected["ids"][i]);
            checkPlace(texts.back(), tokens[i].place, expected["offsets"][i][0], expected["offsets"][i][1]);
        }
        // One short text gives only a rough measure of the library's own error.
        const double bound =
            type == DType::F32 ? 5e-6 : 3 * expected[type == DType::BF16 ? "bf16Error" : "fp16Error"].get<double>();
        CHECK(errorsOf(vectorsOf(tokens), expected["values"]).rootMeanSquare < bound);
    }
}

TEST_CASE("Tokens are placed in the text, and not in its prompt", "[models][encoder]") {
    CpuExecutionContext context;
    TextEncoder encoder{context, folderOf("gemma3-embedder"), exact};
    const auto tokens = encoder.embedTokens(Texts{"the é"}, {.prompt = "Ü: "}).at(0);
    CHECK(vectorsOf(tokens) == vectorsOf(encoder.embedTokens(Texts{"Ü: the é"}).at(0)));
    std::vector<TextRange> places(tokens.size());
    std::ranges::transform(tokens, places.begin(), [](const TokenVector& token) { return token.place.characters; });
    // The start, two bytes, a colon, " the", a space, two bytes and the end.
    CHECK(places == std::vector<TextRange>{{}, {}, {}, {}, {0, 3}, {3, 4}, {4, 5}, {4, 5}, {}});
}

TEMPLATE_TEST_CASE("Prompts and dimensions are as in sentence-transformers", "[models][encoder]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const std::string name = GENERATE("qwen3-embedder", "gemma3-embedder");
    const json expected = expectedOf(name);
    TextEncoder encoder{*context, folderOf(name), exact};
    for (const json& call : expected["calls"]) {
        TextOptions options{.unitLength = call.contains("normalize_embeddings")};
        if (call.contains("prompt")) options.prompt = call["prompt"].get<std::string>();
        if (call.contains("prompt_name")) options.promptName = call["prompt_name"].get<std::string>();
        if (call.contains("truncate_dim")) options.dimensions = call["truncate_dim"].get<std::int64_t>();
        checkAgainst(call, DType::F32, encoder.embed(expected["texts"].get<Texts>(), options));
    }
}

TEMPLATE_TEST_CASE("Entities are those of transformers' pipeline", "[models][encoder]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const std::string name =
        GENERATE("roberta-tokens", "xlm-roberta-tokens", "distilbert-tokens", "mpnet-tokens", "modernbert-tokens");
    const json expected = expectedOf(name);
    const Texts texts = expected["texts"];
    for (const DType type : allTypes) {
        CAPTURE(name, toString(type));
        const std::vector first{Encoding{Tokenizer{folderOf(name)}.encode(texts.front())}};
        checkAgainst(expected, type,
                     rowsOf(TextEncoder{*context, folderOf(name), {.type = type}}.classifyTokens(first).at(0)));
    }
    TextEncoder encoder{*context, folderOf(name), exact};
    for (const auto& [aggregation, wanted] : expected["entities"].items()) {
        const auto found = encoder.findEntities(texts, aggregationNamed(aggregation));
        for (std::size_t text = 0; text < texts.size(); ++text) {
            INFO(name << ", " << aggregation << ": " << texts[text]);
            REQUIRE(found.at(text).size() == wanted[text].size());
            for (std::size_t i = 0; i < found[text].size(); ++i) {
                const json& entity = wanted[text][i];
                CHECK(found[text][i].label == entity[0].get<std::string>());
                CHECK(std::abs(found[text][i].score - entity[1].get<float>()) < 1e-5);
                checkPlace(texts[text], found[text][i].place, entity[2], entity[3]);
            }
        }
    }
}

TEMPLATE_TEST_CASE("A quantized text family errs as its format should", "[models][encoder]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const std::string name = GENERATE("mpnet", "modernbert", "gemma3-embedder");
    const json expected = expectedOf(name);
    TextEncoder encoder{*context, folderOf(name), {.type = DType::F16, .quantization = Quantization::Fp8}};
    // FP8 keeps four bits to the eight of bf16.
    const double error = errorsOf(resultsOf(encoder, expected["texts"]), expected["values"]).rootMeanSquare;
    CHECK(error > expected["fp16Error"].get<double>());
    CHECK(error < 32 * expected["bf16Error"].get<double>());
}

TEST_CASE("Dense modules load with any source of weights, and are shared with the rest", "[models][encoder]") {
    CpuExecutionContext context;
    const std::filesystem::path folder = folderOf("gemma3-embedder");
    const ModelConfig model = ModelConfig::read(folder);
    const json expected = expectedOf("gemma3-embedder");
    const std::vector first{Encoding{Tokenizer{folder}.encode(expected["texts"][0].get<std::string>())}};
    TextEncoder owner{context, model, SafeTensors{folder}, exact};
    CHECK(errorsOf(owner.embed(first), expected["values"]).worst < 2e-5);
    CHECK(TextEncoder{context, model, owner.weights(), exact}.embed(first) == owner.embed(first));
}

TEST_CASE("A decoder's folder says whether it also encodes", "[models][encoder]") {
    CpuExecutionContext context;
    const TemporaryFolder folder{folderOf("qwen3-embedder")};
    CHECK(Generator{context, folder.path()}.score(std::vector{5, 6, 7}).size() == 2);
    CHECK_FALSE(ModelConfig::read(folderOf("gemma3-embedder")).isDecoder());
    writeFile(folder / "1_Pooling/config.json", "{");
    CHECK(Generator{context, folder.path()}.score(std::vector{5, 6, 7}).size() == 2);
    CHECK_REFUSED((TextEncoder{context, folder.path()}), std::runtime_error, "1_Pooling/config.json");
    writeFile(folder / "modules.json",
              R"([{"type": "sentence_transformers.models.Transformer"}, {"type": "own.Score"}])");
    CHECK_FALSE(ModelConfig::read(folder.path()).isTextEncoder());
    CHECK_REFUSED((TextEncoder{context, folder.path()}), std::invalid_argument, "modules.json");
}

TEST_CASE("A call that does not suit a text encoder is refused", "[models][encoder]") {
    CpuExecutionContext context;
    const Texts texts{"a boat"};
    TextEncoder embedder{context, folderOf("gemma3-embedder")};
    using Refused = std::invalid_argument;
    CHECK_REFUSED(embedder.embed(texts, {.promptName = "title"}), Refused, "named 'title'; it has document, query");
    CHECK_REFUSED(embedder.embed(texts, {.prompt = "a", .promptName = "query"}), Refused, "found both");
    CHECK_REFUSED(embedder.embed(texts, {.dimensions = 16}), Refused, "1 to 15 dimensions, found 16");
    CHECK_REFUSED(embedder.embed(texts, {.dimensions = 0}), Refused, "found 0");
    CHECK_REFUSED(embedder.embed(std::vector{Encoding{{1}}}, {.promptName = "query"}), Refused, "token ids");
    CHECK_REFUSED(embedder.embedTokens(texts, {.dimensions = 3}), Refused, "whole text");
    CHECK_REFUSED(embedder.findEntities(texts), Refused, "ForTokenClassification");
    CHECK_REFUSED(aggregationNamed("mean"), Refused, "unknown aggregation 'mean'");
    CHECK_REFUSED(TextEncoder(context, folderOf("mpnet")).findEntities(texts), Refused, "classifies whole texts");

    TextEncoder tagger{context, folderOf("mpnet-tokens"), {.context = 4}};
    CHECK_REFUSED(tagger.findEntities(texts, Aggregation::Simple, {.dimensions = 3}), Refused, "whole text");
    CHECK_REFUSED(tagger.classify(texts), Refused, "classifies each token");
    CHECK_REFUSED(tagger.findEntities(Texts{"a", "a b c"}), TextTooLong, "index 1 has 5 tokens");
    CHECK(tagger.embedTokens(Texts{"a b c"}, {.truncate = true}).at(0).size() == 4);
    CHECK_REFUSED((TextEncoder{context, folderOf("roberta"), {.context = 299}}), Refused, "limit of 298");
}

TEST_CASE("A module that Keel cannot follow is refused by name", "[models][encoder]") {
    CpuExecutionContext context;
    const auto [files, words] = GENERATE(table<std::string, std::string>({
        {R"({"3_Dense/config.json": {"activation_function": "torch.nn.Mish"}})", "activation_function"},
        {R"({"3_Dense/config.json": {"activation_function": "own.Tanh"}})", "activation_function"},
        {R"({"3_Dense/config.json": {"module_input_name": "token_embeddings"}})", "module_input_name"},
        {R"({"2_Dense/config.json": {"bias": true}})", "2_Dense/model.safetensors"},
        {R"({"3_Dense/config.json": {"bias": false}})", "3_Dense/model.safetensors: tensor 'linear.bias'"},
        {R"({"2_Dense/config.json": {"out_features": 5}})", "dense_modules.0.linear.weight"},
        {R"({"sentence_bert_config.json": {"modality_config": {"message": {}}}})", "chat template"},
        {R"({"config_sentence_transformers.json": {"default_prompt_name": "title"}})", "default_prompt_name"},
    }));
    const TemporaryFolder folder{folderOf("gemma3-embedder")};
    change(folder, json::parse(files));
    CHECK_REFUSED((TextEncoder{context, folder.path()}), std::runtime_error, words);
}
