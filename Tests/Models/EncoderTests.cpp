// BERT and ViT against what transformers and sentence-transformers gave for the same folders.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <nlohmann/json.hpp>
#include <numeric>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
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

std::filesystem::path folderOf(const std::string& name) {
    return sourcePath("Tests/Data/Models/" + name);
}

json expectedOf(const std::string& name) {
    return json::parse(readFile(folderOf(name) / "expected.json"));
}

std::vector<TextPair> pairsOf(const json& expected) {
    std::vector<TextPair> pairs;
    for (const json& passage : expected["passages"]) pairs.push_back({expected["query"], passage});
    return pairs;
}

/// The logits of the fixtures' first images, from one graph.
Rows logitsOf(ImageEncoder& encoder, std::size_t graph) {
    Network& network = encoder.network();
    const TensorView input = network.view("pixels", graph);
    std::vector<double> pixels(input.shape.elements());
    for (std::size_t i = 0; i < pixels.size(); ++i) pixels[i] = (static_cast<double>(i * i % 251) - 125) / 64;
    network.write("pixels", encode(input.type, pixels));
    network.run(graph);
    const std::vector<float> logits = network.read<float>("logits", graph);
    const std::int64_t labels = std::ssize(logits) / input.shape[0];
    Rows rows;
    for (auto row = logits.begin(); row != logits.end(); row += labels) rows.emplace_back(row, row + labels);
    return rows;
}

std::filesystem::path learntFolder(const json& expected) {
    try {
        return findModelFolder(expected["model"].get<std::string>());
    } catch (const std::runtime_error& error) {
        SKIP(error.what());
    }
    return {};
}

}  // namespace

TEMPLATE_TEST_CASE("BERT's embeddings agree with sentence-transformers", "[models][encoder]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const json expected = expectedOf("bert");
    const Texts texts = expected["texts"];
    for (const DType type : allTypes) {
        for (const std::int64_t chunk : {160, 1000}) {
            CAPTURE(toString(type), chunk);
            TextEncoder encoder{*context, folderOf("bert"), {.type = type, .chunk = chunk}};
            checkAgainst(expected, type, encoder.embed(texts));
            Rows alone;
            for (const std::string& text : texts) alone.push_back(encoder.embed(Texts{text}).at(0));
            checkAgainst(expected, type, alone);
        }
    }
    for (const auto& [name, variant] : expected["variants"].items()) {
        CAPTURE(name);
        const TemporaryFolder folder{folderOf("bert")};
        for (const auto& [file, content] : variant["files"].items()) {
            std::filesystem::remove(folder / file);
            if (!content.is_null()) writeFile(folder / file, content.dump());
        }
        TextEncoder encoder{*context, folder.path(), {.type = DType::F32}};
        checkAgainst(variant, DType::F32, encoder.embed(texts, {.truncate = true}));
    }
}

TEMPLATE_TEST_CASE("BERT classifies texts and pairs as transformers does", "[models][encoder]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const json expected = expectedOf("bert-classifier");
    for (const DType type : allTypes) {
        CAPTURE(toString(type));
        TextEncoder encoder{*context, folderOf("bert-classifier"), {.type = type}};
        checkAgainst(expected, type, rowsOf(encoder.classify(pairsOf(expected))));
        if (type != DType::F32) continue;
        const std::vector<Classification> answers = encoder.classify(expected["texts"].get<Texts>());
        CHECK(errorsOf(rowsOf(answers), expected["logits"]).worst < 2e-5);
        CHECK(errorsOf(rowsOf(answers, &Classification::probabilities), expected["probabilities"]).worst < 1e-5);
        CHECK(encoder.config().labels.at(10) == "class 10");
    }
}

TEMPLATE_TEST_CASE("ViT agrees with transformers at every batch size", "[models][encoder]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    for (const std::string name : {"vit", "vit-options"}) {
        const json expected = expectedOf(name);
        for (const DType type : allTypes) {
            CAPTURE(name, toString(type));
            ImageEncoder encoder{
                *context, ModelConfig::read(folderOf(name)), SafeTensors{folderOf(name)}, {.type = type, .batch = 9}};
            REQUIRE(encoder.network().plan().graphCount() == 5);
            checkAgainst(expected, type, logitsOf(encoder, 4));
            const double bound =
                type == DType::F32 ? 2e-5 : 3 * expected[type == DType::BF16 ? "bf16Error" : "fp16Error"].get<double>();
            for (std::size_t graph = 0; graph < 4; ++graph) {
                CHECK(errorsOf(logitsOf(encoder, graph), expected["values"]).rootMeanSquare < bound);
            }
        }
    }
}

TEMPLATE_TEST_CASE("A quantized ViT computes what the values of its weights do", "[models][encoder]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const ModelConfig model = ModelConfig::read(folderOf("vit"));
    const json expected = expectedOf("vit");
    const double rounding = 3 * expected["fp16Error"].get<double>();
    const Quantization format = GENERATE(Quantization::Fp8, Quantization::Int4);
    ImageEncoder quantized{
        *context, model, SafeTensors{folderOf("vit")}, {.type = DType::F16, .batch = 4, .quantization = format}};
    ImageEncoder unpacked{*context, model, *quantized.network().storedWeights(), {.type = DType::F32, .batch = 4}};
    const Rows found = logitsOf(quantized, 2);
    const double ofWeights = errorsOf(found, expected["values"]).rootMeanSquare;
    // The CPU rounds Int4's inputs to eight bits, which err a sixteenth as much as four do.
    const bool roundsInputs = TestType::id.type == DeviceType::Cpu && format == Quantization::Int4;
    CHECK(errorsOf(found, logitsOf(unpacked, 2)).rootMeanSquare < rounding + (roundsInputs ? ofWeights / 8 : 0));
    CHECK(ofWeights > rounding);
}

TEMPLATE_TEST_CASE("A ViT's weights are shared at another batch size", "[models][encoder]", Cpu, Cuda) {
    const auto first = contextOn(TestType::id);
    const auto second = contextOn(TestType::id);
    const ModelConfig model = ModelConfig::read(folderOf("vit"));
    ImageEncoder owner{*first, model, SafeTensors{folderOf("vit")}, {.type = DType::F32, .batch = 1}};
    ImageEncoder sharer{*second, model, owner.network().weights(), {.type = DType::F32, .batch = 9}};
    CHECK(second->getMemoryUse().peakDeviceBytes == sharer.footprint().total() - sharer.footprint().weights);
    checkAgainst(expectedOf("vit"), DType::F32, logitsOf(sharer, 4));
}

TEST_CASE("Each option of an encoder changes the result", "[models][encoder]") {
    CpuExecutionContext context;
    const std::string patch =
        GENERATE(R"({"hidden_act": "gelu"})", R"({"layer_norm_eps": null})", R"({"num_attention_heads": 2})");
    CAPTURE(patch);
    const TemporaryFolder bert{folderOf("bert-classifier")};
    const TemporaryFolder vit{folderOf("vit-options")};
    for (const TemporaryFolder* folder : {&bert, &vit}) {
        writeFile(*folder / "config.json", patchJson(readFile(*folder / "config.json"), patch));
    }
    const json pairs = expectedOf("bert-classifier");
    CHECK(errorsOf(rowsOf(TextEncoder{context, bert.path(), {.type = DType::F32}}.classify(pairsOf(pairs))),
                   pairs["values"])
              .worst > 1e-3);
    ImageEncoder images{context, ModelConfig::read(vit.path()), SafeTensors{vit.path()}, {.type = DType::F32}};
    CHECK(errorsOf(logitsOf(images, 2), expectedOf("vit-options")["values"]).worst > 1e-4);
}

TEMPLATE_TEST_CASE("Any number of texts go through an encoder in order, allocating nothing", "[models][encoder]", Cpu,
                   Cuda) {
    const auto context = contextOn(TestType::id);
    const json expected = expectedOf("bert");
    TextEncoder encoder{*context, folderOf("bert"), {.type = DType::F32, .chunk = 700}};
    const MemoryUse loaded = context->getMemoryUse();
    encoder.warmUp();

    // A long run of empty texts fills a pass with results before it is full of tokens.
    Texts texts;
    json wanted;
    for (std::size_t i = 0; i < 500; ++i) {
        const std::size_t which = i < 200 ? 1 : i * i % 11 % expected["texts"].size();
        texts.push_back(expected["texts"][which]);
        wanted["values"].push_back(expected["values"][which]);
    }
    checkAgainst(wanted, DType::F32, encoder.embed(texts));
    CHECK(encoder.embed(Texts{}).empty());
    CHECK(context->getMemoryUse().allocations == loaded.allocations);
}

TEMPLATE_TEST_CASE("Every family's footprint is exact, alone and beside another", "[models][encoder]", Cpu, Cuda) {
    const auto isLarge = GENERATE(false, true);
    const Quantization format = isLarge ? Quantization::Int4 : Quantization::None;
    const auto check = [](const IExecutionContext& context, const Footprint& planned) {
        CHECK(context.getMemoryUse().deviceBytes == planned.total());
        CHECK(context.getMemoryUse().peakDeviceBytes <= planned.peak());
        CHECK(context.getMemoryUse().pinnedBytes == planned.pinned);
    };
    const ModelConfig bert = ModelConfig::read(folderOf("bert-classifier"));
    const ModelConfig vit = ModelConfig::read(folderOf("vit"));
    const TextEncoderOptions text{.chunk = isLarge ? 2048 : 160, .quantization = format};
    const ImageEncoderOptions image{.batch = isLarge ? 40 : 1, .quantization = format};
    const GeneratorOptions decoding{.sequences = isLarge ? 3 : 1, .chunk = 64, .quantization = format};

    for (const std::string name : {"mistral", "qwen2", "qwen3", "gemma3"}) {
        CAPTURE(name, isLarge);
        const ModelConfig decoder = ModelConfig::read(folderOf(name));
        const auto alone = contextOn(TestType::id);
        const Footprint ofDecoder = Generator::footprint(alone->getSpec(), decoder, decoding);
        Generator only{*alone, folderOf(name), decoding};
        const std::vector<std::int32_t> ids = only.generate({{1, 2, 3}, 8}).ids;
        check(*alone, ofDecoder);

        const auto shared = contextOn(TestType::id);
        const Footprint both = combine(TextEncoder::footprint(shared->getSpec(), bert, text), ofDecoder);
        shared->reserveScratch(both.scratch);
        TextEncoder encoder{*shared, folderOf("bert-classifier"), text};
        Generator generator{*shared, folderOf(name), decoding};
        encoder.classify(Texts{"a boat"});
        CHECK(generator.generate({{1, 2, 3}, 8}).ids == ids);
        check(*shared, both);
    }
    const auto forText = contextOn(TestType::id);
    TextEncoder encoder{*forText, folderOf("bert-classifier"), text};
    encoder.classify(Texts{"a boat"});
    check(*forText, TextEncoder::footprint(forText->getSpec(), bert, text));

    const auto forImages = contextOn(TestType::id);
    ImageEncoder images{*forImages, vit, SafeTensors{folderOf("vit")}, image};
    logitsOf(images, 0);
    check(*forImages, ImageEncoder::footprint(forImages->getSpec(), vit, image));
}

TEST_CASE("An encoder refuses what it cannot use, and works afterwards", "[models][encoder]") {
    CpuExecutionContext context;
    TextEncoder encoder{context, folderOf("bert"), {.context = 12}};
    const Rows before = encoder.embed(Texts{"a b c d e f g h i j"});
    const auto embed = [&](const Encoding& text) { return encoder.embed(std::vector{Encoding{{2, 3}}, text}); };

    CHECK_REFUSED(encoder.embed(Texts{"a", "a b c d e f g h i j k"}), TextTooLong,
                  "index 1 has 13 tokens, past the context of 12");
    CHECK_REFUSED(encoder.embed(Texts{"a", "b", "\xE6\xAD"}), TextError, "index 2 cannot be encoded");
    CHECK_REFUSED(embed({}), TextError, "index 1 has no tokens");
    CHECK_REFUSED(embed({{2, 92}}), TextError, "the id 92, and the model has 92 ids");
    CHECK_REFUSED(embed({{2, 3}, {0, 2}}), TextError, "the segment 2");
    CHECK_REFUSED(embed({{2, 3}, {0}}), TextError, "1 segments for 2 ids");
    CHECK_REFUSED(encoder.classify(Texts{"a"}), std::invalid_argument, "has no classifier");
    CHECK(encoder.embed(Texts{"a b c d e f g h i j k l"}, {.truncate = true}) == before);

    CHECK_REFUSED((TextEncoder{context, folderOf("bert"), {.context = 161}}), std::invalid_argument, "limit of 160");
    CHECK_REFUSED((TextEncoder{context, folderOf("qwen3")}), std::invalid_argument, "found a qwen3 model");
    CHECK_REFUSED((Generator{context, folderOf("bert")}), std::invalid_argument, "found a bert model");
    CHECK_REFUSED((ImageEncoder{context, encoder.config(), RandomWeights{}}), std::invalid_argument,
                  "found a bert model");
    CHECK_REFUSED((TextEncoder{context, encoder.config(), encoder.weights()}.embed(Texts{"a"})), std::logic_error,
                  "only encodings");

    const TemporaryFolder dense{folderOf("bert")};
    json modules = json::parse(readFile(dense / "modules.json"));
    modules[2]["type"] = "sentence_transformers.models.LSTM";
    writeFile(dense / "modules.json", modules.dump());
    CHECK_REFUSED(ModelConfig::read(dense.path()), std::runtime_error, "models.LSTM");
}

TEST_CASE("A folder's settings for its tokenizer are honoured or refused", "[models][encoder]") {
    CpuExecutionContext context;
    const json expected = expectedOf("bert-classifier");
    const auto classify = [&](const std::string& file, const std::string& content, const TextOptions& options = {}) {
        const TemporaryFolder folder{folderOf("bert-classifier")};
        writeFile(folder / file, content);
        return rowsOf(TextEncoder{context, folder.path(), {.type = DType::F32}}.classify(pairsOf(expected), options));
    };
    const std::string tokenizer = "tokenizer_config.json";
    for (const std::string content : {R"({"tokenizer_class": "TokenizersBackend"})",
                                      R"({"model_input_names": ["input_ids"], "do_lower_case": false})"}) {
        CHECK(errorsOf(classify(tokenizer, content), expected["withoutSegments"]).worst < 2e-5);
    }
    checkAgainst(expected, DType::F32, classify(tokenizer, R"({"truncation_side": "left", "do_lower_case": false})"));
    CHECK_REFUSED(classify(tokenizer, R"({"truncation_side": "left"})", {.truncate = true}), std::invalid_argument,
                  "truncation_side");

    const std::string sentences = "sentence_bert_config.json";
    CHECK_REFUSED(classify(sentences, R"({"processing_kwargs": {"text": {"add_special_tokens": false}}})"),
                  std::runtime_error, "add_special_tokens is false");
    CHECK_REFUSED(classify(sentences, R"({"modality_config": {"text": {"method_output_name": ["hidden_states", 1]}}})"),
                  std::runtime_error, "method_output_name");
}

TEST_CASE("Encoders load under every name that transformers has saved", "[models][encoder]") {
    CpuExecutionContext context;
    const auto renamed = [](const std::string& name, const std::vector<std::array<std::string, 2>>& changes) {
        HostWeights weights{SafeTensors{folderOf(name)}};
        for (const std::string& old : weights.names()) {
            std::string changed = old;
            for (const auto& [from, to] : changes) {
                if (const std::size_t at = changed.find(from); at != std::string::npos)
                    changed.replace(at, from.size(), to);
            }
            if (changed != old) weights.rename(old, changed);
        }
        return weights;
    };
    const auto classify = [&](const HostWeights& weights) {
        TextEncoder encoder{context, ModelConfig::read(folderOf("bert-classifier")), weights};
        return rowsOf(encoder.classify(std::vector{Encoding{{2, 9, 7, 3}}}));
    };
    HostWeights old =
        renamed("bert-classifier", {{"bert.", ""}, {"Norm.weight", "Norm.gamma"}, {"Norm.bias", "Norm.beta"}});
    old.add("cls.predictions.bias", DType::F32, {1}, std::vector{1.0});
    CHECK(classify(old) == classify(renamed("bert-classifier", {})));
    old.add("embeddings.LayerNorm.bias", DType::F32, {1}, std::vector{1.0});
    CHECK_REFUSED(classify(old), std::runtime_error, "two names for one weight");

    const HostWeights inMemory = renamed("vit", {{"encoder.layer", "layers"},
                                                 {"attention.query", "q_proj"},
                                                 {"attention.key", "k_proj"},
                                                 {"attention.value", "v_proj"},
                                                 {"attention.output.dense", "attention.o_proj"},
                                                 {"intermediate.dense", "mlp.fc1"},
                                                 {"output.dense", "mlp.fc2"}});
    REQUIRE(inMemory.contains("vit.layers.1.attention.q_proj.bias"));
    ImageEncoder images{context, ModelConfig::read(folderOf("vit")), inMemory, {.type = DType::F32, .batch = 9}};
    checkAgainst(expectedOf("vit"), DType::F32, logitsOf(images, 4));
}

TEST_CASE("Labels that are independent, or alone, have sigmoids", "[models][encoder]") {
    const std::vector logits{0.0F, std::log(3.0F), 0.0F};
    CHECK(errorsOf({Classification::fromLogits({}, logits).probabilities}, {{0.2F, 0.6F, 0.2F}}).worst < 1e-6);
    CHECK(errorsOf({Classification::fromLogits({.problem = ProblemType::MultiLabel}, logits).probabilities},
                   {{0.5F, 0.75F, 0.5F}})
              .worst < 1e-6);
    CHECK(Classification::fromLogits({}, std::vector{0.0F}).probabilities == std::vector{0.5F});
    CHECK(Classification{logits}.top(9) == std::vector<std::size_t>{1, 0, 2});
    CHECK_REFUSED(Classification::fromLogits({}, std::vector{NAN}), std::runtime_error, "not finite");
}

TEMPLATE_TEST_CASE("all-MiniLM-L6-v2 agrees with sentence-transformers", "[models][encoder][real]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const json expected = json::parse(readFile(folderOf("Learnt") / "minilm.json"));
    const Rows wanted = expected["values"];
    for (const auto& [weights, leastCosine] :
         {std::pair{"fp32", 0.9999}, {"fp16", 0.999}, {"bf16", 0.999}, {"fp8", 0.995}, {"int4", 0.85}}) {
        TextEncoderOptions options;
        options.setWeights(weights);
        const Rows found = TextEncoder{*context, learntFolder(expected), options}.embed(expected["texts"].get<Texts>());
        for (std::size_t i = 0; i < wanted.size(); ++i) {
            CAPTURE(weights, i);
            const auto dot = [](const auto& a, const auto& b) {
                return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
            };
            CHECK(std::abs(dot(found.at(i), found.at(i)) - 1) < 1e-5);
            CHECK(dot(found.at(i), wanted[i]) >= leastCosine);
        }
    }
}

TEMPLATE_TEST_CASE("ms-marco-MiniLM-L6-v2 gives the scores of sentence-transformers", "[models][encoder][real]", Cpu,
                   Cuda) {
    const auto context = contextOn(TestType::id);
    const json expected = json::parse(readFile(folderOf("Learnt") / "ms-marco.json"));
    TextEncoder encoder{*context, learntFolder(expected), {.type = DType::F32}};
    CHECK(errorsOf(rowsOf(encoder.classify(pairsOf(expected))), expected["values"]).worst < 1e-4);
}
