// Families that an application writes, under each of Keel's runners.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <nlohmann/json.hpp>
#include <span>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include "Support/Checks.h"
#include "Support/Configs.h"
#include "Support/Files.h"

import Keel.Test;
import Opt;

using namespace keel;
using namespace keel::test;

namespace {

using Ids = std::vector<std::int32_t>;
using nlohmann::json;

std::filesystem::path folderOf(const std::string& name) {
    return sourcePath("Tests/Data/Models/" + name);
}

double worstError(const std::vector<float>& found, const std::vector<float>& wanted) {
    REQUIRE(found.size() == wanted.size());
    double worst = 0;
    for (std::size_t i = 0; i < found.size(); ++i) worst = std::max<double>(worst, std::abs(found[i] - wanted[i]));
    return worst;
}

/// Takes over a type from the built-in family, whatever the folder's settings.
std::vector<ModelFamily> familyOf(const std::string& modelType, const ModelSpec& spec) {
    return {{.modelTypes = {modelType}, .read = [spec](const JsonValue&) { return spec; }}};
}

}  // namespace

// A setting that no family would read cannot be written.
static_assert(!std::is_default_constructible_v<ModelConfig> && std::is_const_v<decltype(ModelConfig::layers)>);

TEMPLATE_TEST_CASE("The sample family agrees with transformers, alone and in a batch", "[models][own]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const json expected = json::parse(readFile(folderOf("opt") / "expected.json"));
    const Ids ids = expected["ids"];
    const GeneratorOptions options{.type = DType::F32, .sequences = 3, .chunk = GENERATE(1, 27, 256)};
    Generator generator{*context, folderOf("opt"), options, {optFamily()}};
    CHECK(worstError(generator.score(ids), expected["logProbs"]) < 1e-4);

    const Request request{{ids.begin(), ids.begin() + expected["promptLength"].get<int>()},
                          std::ssize(expected["greedy"])};
    const auto completions = generator.generateAll(std::vector{request, Request{{5, 6}, 3}, request, request});
    for (const int which : {0, 2, 3}) CHECK(completions.at(which).ids == expected["greedy"].get<Ids>());
    CHECK(context->getMemoryUse().deviceBytes ==
          Generator::footprint(context->getSpec(), generator.config(), options).total());
}

TEST_CASE("The sample family does not say how it splits, and so is whole on every rank", "[models][own][split]") {
    const auto context = joinRanks("cpu,cpu,cpu", {.cpuThreads = 1});
    const json expected = json::parse(readFile(folderOf("opt") / "expected.json"));
    Generator generator{*context, folderOf("opt"), {.type = DType::F32}, {optFamily()}};
    CHECK(worstError(generator.score(expected["ids"].get<Ids>()), expected["logProbs"]) < 1e-4);
    CHECK(generator.footprint().weights ==
          Generator::footprint(DeviceSpec::named("h100"), generator.config(), {.type = DType::F32}).weights);
}

TEMPLATE_TEST_CASE("The sample family is quantized without saying how", "[models][own]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const auto other = contextOn(TestType::id);
    const json expected = json::parse(readFile(folderOf("opt") / "expected.json"));
    const auto load = [&](IExecutionContext& on, Quantization format) {
        return Generator{on, folderOf("opt"), {.type = DType::F16, .quantization = format}, {optFamily()}};
    };
    Generator exact = load(*context, Quantization::None);
    Generator quantized = load(*other, Quantization::Fp8);
    const auto errorOf = [&](Generator& generator) {
        return worstError(generator.score(expected["ids"].get<Ids>()), expected["logProbs"]);
    };
    CHECK(errorOf(exact) < 0.02);
    CHECK(errorOf(quantized) > 0.02);
    CHECK(errorOf(quantized) < 1);
    CHECK(quantized.footprint().weights < exact.footprint().weights * 3 / 4);
}

TEST_CASE("The sample family is unknown until it is given, and refuses what it lacks", "[models][own]") {
    CHECK_REFUSED(ModelConfig::read(folderOf("opt")), std::runtime_error, R"(model_type is "opt")");
    const std::string key = GENERATE("do_layer_norm_before", "word_embed_proj_dim", "num_attention_heads");
    const json patch{{key, key.starts_with("do_") ? json(false) : json(5)}};
    CHECK_REFUSED(ModelConfig::fromJson(patchedConfig("opt", patch.dump()), {optFamily()}), std::runtime_error, key);
}

TEST_CASE("A window that a family misstates costs memory, and changes no result", "[models][own]") {
    CpuExecutionContext context;
    const json expected = json::parse(readFile(folderOf("mistral") / "expected.json"));
    ModelSpec spec = ModelConfig::read(folderOf("mistral")).spec();
    spec.decoder->window = GENERATE(std::optional<std::int64_t>{}, 5, 130);
    Generator generator{context, folderOf("mistral"), {.type = DType::F32, .chunk = 32}, familyOf("mistral", spec)};
    CHECK(worstError(generator.score(expected["ids"].get<Ids>()), expected["logProbs"]) < 1e-4);
}

TEMPLATE_TEST_CASE("A text encoder of the application's own embeds texts", "[models][own]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const auto bagOfWords = [](const TextInputs& in) { return embedding(in.tokens, "table", {4, 2, in.type}); };
    const ModelSpec spec{.layers = 1,
                         .textEncoder = TextEncoderSpec{.names = {.blocks = "table"},
                                                        .vocabulary = 4,
                                                        .contextLimit = 8,
                                                        .sentence = {.poolings = {Pooling::Max}},
                                                        .hidden = bagOfWords}};
    HostWeights weights;
    weights.add("table.weight", DType::F32, {4, 2}, std::vector<double>{0, 7, 1, 6, 2, 5, 3, 4});
    TextEncoder encoder{*context, ModelConfig::fromJson(R"({"model_type": "bag"})", familyOf("bag", spec)), weights};
    CHECK(encoder.embed(std::vector{Encoding{{0, 2}}, Encoding{{3}, {1}}}) ==
          std::vector<std::vector<float>>{{2, 7}, {3, 4}});
}

TEMPLATE_TEST_CASE("An image model of the application's own classifies files", "[models][own]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const ImageShape image = ModelConfig::read(folderOf("vit")).spec().imageEncoder->image;
    const auto classify = [=](const Value& pixels) {
        return linear(patches(pixels, image.height, image.width), "fc", {.features = 2, .fp32Output = true});
    };
    const ModelSpec spec{
        .layers = 1,
        .imageEncoder = ImageEncoderSpec{
            .names = {.blocks = "fc"}, .image = image, .labels = {{"no", "yes"}}, .classify = classify}};
    const TemporaryFolder folder{folderOf("vit")};
    const TensorShape filters{2, image.channels, image.height, image.width};
    HostWeights weights;
    weights.add("fc.weight", DType::F32, filters, std::vector<double>(filters.elements()));
    weights.add("fc.bias", DType::F32, {2}, std::vector<double>{-1, 2});
    SafeTensors::write(folder / "model.safetensors", weights);

    ImageClassifier classifier{*context, folder.path(), {}, familyOf("vit", spec)};
    CHECK(classifier.classify(std::vector{sourcePath("Tests/Data/Vision/wide.jpg")}).at(0).logits ==
          std::vector{-1.0F, 2.0F});
    CHECK(classifier.config().labels.at(1) == "yes");
}

TEST_CASE("A family's mistakes are named before anything is allocated", "[models][own]") {
    const auto planWith = [](const std::function<void(ModelSpec&)>& edit) {
        ModelSpec spec = ModelConfig::read(folderOf("opt"), {optFamily()}).spec();
        edit(spec);
        Generator::footprint(DeviceSpec::named("h100"), ModelConfig::read(folderOf("opt"), familyOf("opt", spec)));
    };
    using Refusal = std::invalid_argument;
    CHECK_REFUSED(planWith([](auto& spec) { spec.decoder.reset(); }), Refusal, "gives no decoder");
    CHECK_REFUSED(planWith([](auto& spec) { spec.decoder->names.tiedTo = ""; }), Refusal, "gives no names.head");
    CHECK_REFUSED(planWith([](auto& spec) { spec.decoder->names.blocks = ""; }), Refusal, "gives no names.blocks");
    CHECK_REFUSED(planWith([](auto& spec) { spec.decoder->names.blocks = "h."; }), Refusal,
                  "none of its weights starts");
    const auto nameAllAlike = [](ModelSpec& spec) {
        spec.decoder->hidden = [hidden = spec.decoder->hidden](const DecoderInputs& in) {
            const auto attend = [&](const Value& qkv, std::string_view, const AttentionOptions& options) {
                return in.attention(qkv, "same", options);
            };
            return hidden({in.type, in.tokens, in.positions, attend});
        };
    };
    CHECK_REFUSED(planWith(nameAllAlike), Refusal, "would share a KV cache");
    CHECK_REFUSED(planWith([](auto& spec) { ++spec.decoder->vocabulary; }), Refusal, "names two different tensors");
    CHECK_REFUSED(
        planWith([](auto& spec) { spec.decoder->hidden = [](const DecoderInputs& in) { return in.tokens; }; }), Refusal,
        "a hidden row for each of 2 tokens");
}
