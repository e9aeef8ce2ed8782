// Each family against what transformers gave for the same folder.

#include <algorithm>
#include <array>
#include <catch2/generators/catch_generators_range.hpp>
#include <cmath>
#include <filesystem>
#include <functional>
#include <nlohmann/json.hpp>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "Formats/Editing.h"
#include "Support/Checks.h"
#include "Support/Files.h"

import Keel.Test;

using namespace keel;
using namespace keel::test;

namespace {

using Ids = std::vector<std::int32_t>;
using nlohmann::json;

constexpr std::array tinyModels{"llama",      "llama-tied-biased", "llama3",  "gpt2",   "gpt2-options",
                                "mistral",    "mistral3",          "qwen2",   "qwen3",  "qwen3-moe",
                                "qwen3.5",    "qwen3.5-moe",       "gemma2",  "gemma3", "gemma4",
                                "gemma4-moe", "gemma4-unified",    "gpt-oss", "phi3",   "smollm3"};

double rootMeanSquare(const std::vector<float>& found, const json& wanted) {
    double squares = 0;
    for (std::size_t i = 0; i < found.size(); ++i) squares += std::pow(found[i] - wanted[i].get<double>(), 2);
    return std::sqrt(squares / static_cast<double>(found.size()));
}

/// In fp32 every log-probability is close. In 16 bits the error is at most half as large again as transformers' own.
void checkScores(Generator& generator, DType type, const json& expected, double fp32Tolerance) {
    const std::vector<float> found = generator.score(expected["ids"].get<Ids>());
    const auto wanted = expected["logProbs"].get<std::vector<double>>();
    REQUIRE(found.size() == wanted.size());
    double worst = 0;
    for (std::size_t i = 0; i < found.size(); ++i) worst = std::max(worst, std::abs(found[i] - wanted[i]));
    const double error = rootMeanSquare(found, expected["logProbs"]);
    REQUIRE(std::isfinite(error));
    if (type == DType::F32) {
        CHECK(worst < fp32Tolerance);
    } else {
        CHECK(error <= 1.5 * expected[type == DType::BF16 ? "bf16Error" : "fp16Error"].get<double>());
    }
}

/// Routers, the rates of DeltaNet and the share of Qwen's shared expert are not.
bool isQuantizedInBlocks(const std::string& tensor) {
    constexpr std::array endings{
        "_proj.weight", "_qkv.weight", "_z.weight", "input_gate.weight", "layer_projection.weight", "_proj"};
    return std::ranges::any_of(endings, [&](const char* ending) { return tensor.ends_with(ending); });
}

/// What quantizing leaves of a matrix, or of a stack of them.
std::vector<double> valuesLeft(IExecutionContext& context, const WeightSource& stored, const std::string& tensor,
                               Quantization format, bool isTransposed) {
    const auto loaded = [&](const WeightSource& source, DType type, const TensorShape& shape, Quantization as) {
        Graph graph{context.getSpec()};
        graph.weight(tensor, type, {shape.rows(), shape.width()}, {.quantization = as});
        std::vector<float> values(shape.elements());
        Network{context, Plan{graph}, source}.storedWeights()->read(tensor, 0,
                                                                    std::as_writable_bytes(std::span{values}));
        return std::vector<double>(values.begin(), values.end());
    };
    const TensorShape shape = stored.describe(tensor).shape;
    if (!isTransposed) return loaded(stored, DType::F16, shape, format);

    const auto transposed = [](const std::vector<double>& values, std::int64_t rows, std::int64_t columns) {
        std::vector<double> result(values.size());
        for (std::int64_t i = 0; i < std::ssize(values); ++i)
            result[i - i % (rows * columns) + i % columns * rows + i / columns % rows] = values[i];
        return result;
    };
    const TensorShape usual{shape[0], shape[2], shape[1]};
    HostWeights turned;
    turned.add(tensor, DType::F32, usual,
               transposed(loaded(stored, DType::F32, shape, Quantization::None), shape[1], shape[2]));
    return transposed(loaded(turned, DType::F16, usual, format), shape[2], shape[1]);
}

void checkLearnt(DeviceId device, const std::string& name) {
    const auto context = contextOn(device);
    const json expected = json::parse(readFile(sourcePath("Tests/Data/Models/Learnt/" + name + ".json")));
    std::filesystem::path folder = sourcePath(expected["model"].get<std::string>());
    try {
        if (!exists(folder)) folder = findModelFolder(expected["model"].get<std::string>());
    } catch (const std::runtime_error& error) {
        SKIP(error.what());
    }
    const Tokenizer tokenizer{folder};
    CHECK(tokenizer.encode(expected["text"].get<std::string>()) == expected["ids"].get<Ids>());
    for (const DType type : {DType::F32, DType::BF16, DType::F16}) {
        CAPTURE(toString(type));
        Generator generator{*context, folder, {.type = type, .context = 512}};
        checkScores(generator, type, expected, 2e-3);
        if (type != DType::F32) continue;
        const Ids ids = generator.generate({tokenizer.encode(expected["prompt"].get<std::string>()), 32}).ids;
        CHECK(ids == expected["greedy"].get<Ids>());
        CHECK(tokenizer.decode(ids) == expected["greedyText"].get<std::string>());
        const Request penalised{expected["promptIds"].get<Ids>(), 32, {.repetitionPenalty = expected["penalty"]}};
        CHECK(generator.generate(penalised).ids == expected["penalised"].get<Ids>());
    }
}

}  // namespace

TEMPLATE_TEST_CASE("Tiny models agree with transformers", "[models]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const std::string name = GENERATE(from_range(tinyModels));
    const std::filesystem::path folder = sourcePath("Tests/Data/Models/" + name);
    const json expected = json::parse(readFile(folder / "expected.json"));
    Request request{expected["ids"].get<Ids>(), std::ssize(expected["greedy"])};
    request.prompt.resize(expected["promptLength"]);

    for (const DType type : {DType::F32, DType::BF16, DType::F16}) {
        // A chunk of one scores through the kernels that decode.
        for (const std::int64_t chunk : {1, 27, 256}) {
            CAPTURE(name, toString(type), chunk);
            Generator generator{*context, folder, {.type = type, .chunk = chunk}};
            checkScores(generator, type, expected, 1e-4);
            if (type != DType::BF16) CHECK(generator.generate(request).ids == expected["greedy"].get<Ids>());
        }
    }
}

TEMPLATE_TEST_CASE("Tiny models agree with transformers in a batch, and in the planned bytes", "[models]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const std::string name = GENERATE(from_range(tinyModels));
    const std::filesystem::path folder = sourcePath("Tests/Data/Models/" + name);
    const json expected = json::parse(readFile(folder / "expected.json"));
    const Ids greedy = expected["greedy"];
    // Each request joins the same continuation at a point of its own.
    std::vector<Request> requests;
    for (const std::ptrdiff_t given : {7, 0, 18, 3, 11}) {
        Request& request = requests.emplace_back(expected["ids"].get<Ids>(), std::ssize(greedy) - given);
        request.prompt.resize(expected["promptLength"]);
        request.prompt.insert(request.prompt.end(), greedy.begin(), greedy.begin() + given);
    }
    for (const bool shares : {false, true}) {
        CAPTURE(name, shares);
        const GeneratorOptions options{
            .type = shares ? DType::F32 : DType::F16, .sequences = 3, .chunk = 32, .sharePrefixes = shares};
        Generator generator{*context, folder, options};
        const std::vector<Completion> completions = generator.generateAll(requests);
        for (std::size_t i = 0; i < requests.size(); ++i)
            CHECK(completions[i].ids == Ids(greedy.end() - requests[i].maxTokens, greedy.end()));
        CHECK(context->getMemoryUse().deviceBytes ==
              Generator::footprint(context->getSpec(), ModelConfig::read(folder), options).total());
    }
}

TEMPLATE_TEST_CASE("With a setting changed, tiny models still agree with transformers", "[models]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    std::size_t checked = 0;
    for (const char* const name : tinyModels) {
        const std::filesystem::path folder = sourcePath("Tests/Data/Models") / name;
        if (!exists(folder / "variants.json")) continue;
        const Ids ids = json::parse(readFile(folder / "expected.json"))["ids"];
        for (const json& variant : json::parse(readFile(folder / "variants.json"))) {
            CAPTURE(name, variant["patch"].dump());
            const auto model =
                ModelConfig::fromJson(patchJson(readFile(folder / "config.json"), variant["patch"].dump()));
            const std::vector<float> found =
                Generator{*context, model, SafeTensors{folder}, {.type = DType::F32, .chunk = 64}}.score(ids);
            const json& last = variant["lastLogProbs"];
            CHECK(rootMeanSquare({found.end() - std::ssize(last), found.end()}, last) < 5e-5);
            ++checked;
        }
    }
    CHECK(checked > 0);
}

TEST_CASE("Each option of a configuration changes the result", "[models]") {
    const auto [name, patch] = GENERATE(table<std::string, std::string>({
        {"mistral", R"({"sliding_window": 69})"},
        {"mistral", R"({"sliding_window": 71})"},
        {"mistral", R"({"sliding_window": null})"},
        {"mistral", R"({"hidden_act": "relu"})"},
        {"qwen2", R"({"use_sliding_window": false, "layer_types": null})"},
        {"qwen2", R"({"max_window_layers": 0, "layer_types": null})"},
        {"qwen2", R"({"rope_parameters": {"factor": 5}})"},
        {"qwen2", R"({"rope_parameters": {"original_max_position_embeddings": 400}})"},
        {"qwen3", R"({"layer_types": ["sliding_attention", "sliding_attention", "full_attention"]})"},
        {"qwen3", R"({"rms_norm_eps": 0.05})"},
        {"qwen3", R"({"rope_parameters": {"attention_factor": null}})"},
        {"qwen3", R"({"rope_parameters": {"beta_fast": null}})"},
        {"qwen3", R"({"rope_parameters": {"beta_slow": null}})"},
        {"qwen3", R"({"rope_parameters": {"truncate": null}})"},
        {"gemma3", R"({"query_pre_attn_scalar": null})"},
        {"gemma3", R"({"hidden_activation": "silu"})"},
        {"gemma3", R"({"sliding_window": 32})"},
        {"gemma3", R"({"rope_parameters": {"sliding_attention": null}})"},
        {"gemma3", R"({"rope_parameters": {"full_attention": {"rope_theta": null}}})"},
        {"gemma3", R"({"rope_parameters": {"full_attention": {"rope_type": "default"}}})"},
    }));
    CAPTURE(name, patch);
    const TemporaryFolder folder{sourcePath("Tests/Data/Models/" + name)};
    writeFile(folder / "config.json", patchJson(readFile(folder / "config.json"), patch));
    const json expected = json::parse(readFile(folder / "expected.json"));
    CpuExecutionContext context;
    Generator generator{context, folder.path(), {.type = DType::F32}};
    CHECK(rootMeanSquare(generator.score(expected["ids"].get<Ids>()), expected["logProbs"]) > 3e-3);
}

TEMPLATE_TEST_CASE("A model built for 16 tokens runs any fewer, and no more", "[models]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const std::filesystem::path folder = sourcePath(GENERATE("Tests/Data/Models/llama", "Tests/Data/Models/gpt2"));
    const json expected = json::parse(readFile(folder / "expected.json"));
    const Ids ids = expected["ids"];
    Generator generator{*context, folder, {.type = DType::F32, .context = 16}};
    // The last token of a score is only a target, so two tokens run one row.
    for (const std::size_t tokens : {2, 5, 16}) {
        const std::vector<float> found = generator.score(std::span{ids}.first(tokens));
        CHECK(found.size() == tokens - 1);
        CHECK(rootMeanSquare(found, expected["logProbs"]) < 2e-5);
    }
    CHECK_REFUSED(generator.generate({Ids(17)}), std::invalid_argument, "17 tokens, past the context of 16");
}

TEMPLATE_TEST_CASE("A Gemma whose residuals pass 65,504 runs in its own bf16, and says why not in fp16", "[models]",
                   Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const std::filesystem::path folder = sourcePath("Tests/Data/Models/gemma3");
    const ModelConfig model = ModelConfig::read(folder);
    HostWeights weights{SafeTensors{folder}};
    weights.add("model.layers.0.post_feedforward_layernorm.weight", DType::F32, {40}, std::vector(40, 6e4));
    const Ids ids{5, 60, 7, 31, 2, 88};
    const auto scores = [&](const GeneratorOptions& options) {
        return Generator{*context, model, weights, options}.score(ids);
    };
    CHECK(rootMeanSquare(scores({}), scores({.type = DType::F32})) < 0.1);
    CHECK_REFUSED(scores({.type = DType::F16}), std::runtime_error, "overflows fp16");
}

TEST_CASE("A Qwen3.5 that MLX has converted is refused, since its norms would be misread", "[models]") {
    const TemporaryFolder folder{sourcePath("Tests/Data/Models/qwen3.5")};
    HostWeights weights{SafeTensors{folder.path()}};
    const std::string filters = "model.language_model.layers.0.linear_attn.conv1d.weight";
    const TensorShape shape = weights.describe(filters).shape;
    weights.add(filters, DType::BF16, {shape[0], shape[2], 1}, std::vector<double>(shape.elements()));
    SafeTensors::write(folder / "model.safetensors", weights);
    CpuExecutionContext context;
    CHECK_REFUSED((Generator{context, folder.path()}), std::runtime_error, "is [224, 4, 1], as MLX stores it");
}

TEMPLATE_TEST_CASE("An id that the model has and its tokenizer lacks is no text, and can be fed back", "[models]", Cpu,
                   Cuda) {
    const auto context = contextOn(TestType::id);
    const TemporaryFolder folder{sourcePath("Tests/Data/Models/llama")};
    writeFile(folder / "tokenizer.json",
              R"({"model": {"type": "BPE", "vocab": {"a": 0, "b": 1}, "merges": []}, "decoder": {"type": "Fuse"}})");
    const Tokenizer tokenizer{folder.path()};
    Generator generator{*context, folder.path()};
    const Ids drawn = generator.generate({tokenizer.encode("ab"), 2, {}, Ids{}}).ids;
    REQUIRE(drawn.at(0) > 1);

    CHECK(tokenizer.decode(Ids{0, drawn[0], 1}) == "ab");
    CHECK(StreamingDecoder{tokenizer}.push(drawn[0]).empty());
    CHECK(generator.generate({{0, 1, drawn[0]}, 1}).ids == Ids{drawn.at(1)});
    CHECK_REFUSED(generator.generate({{0, 96}}), std::invalid_argument, "outside the vocabulary of 96");
}

TEMPLATE_TEST_CASE("Every family computes with quantized weights what it does with their values", "[models]", Cpu,
                   Cuda) {
    const auto context = contextOn(TestType::id);
    // Every expert is chosen, since a choice that rounding changed would swamp the other errors.
    const auto [name, patch] = GENERATE(table<std::string, std::string>({
        {"mistral", "{}"},
        {"mistral3", "{}"},
        {"qwen2", "{}"},
        {"qwen3", "{}"},
        {"qwen3-moe", R"({"num_experts_per_tok": 7})"},
        {"qwen3.5", "{}"},
        {"qwen3.5-moe", R"({"num_experts_per_tok": 6})"},
        {"gemma2", "{}"},
        {"gemma3", "{}"},
        {"gemma4", "{}"},
        {"gemma4-moe", R"({"top_k_experts": 6})"},
        {"gpt-oss", R"({"num_experts_per_tok": 5})"},
        {"phi3", "{}"},
        {"smollm3", "{}"},
    }));
    const std::filesystem::path folder = sourcePath("Tests/Data/Models/" + name);
    const json expected = json::parse(readFile(folder / "expected.json"));
    const ModelConfig model = ModelConfig::fromJson(patchJson(readFile(folder / "config.json"), patch));
    const auto scores = [&](const WeightsView& weights, const GeneratorOptions& options) {
        return Generator{*context, model, weights, options}.score(expected["ids"].get<Ids>());
    };
    const bool onCpu = TestType::id.type == DeviceType::Cpu;
    const CheckpointNames& names = model.spec().decoder.value().names;
    const Quantization ofHead = onCpu ? Quantization::Int8 : names.tiedTo ? Quantization::None : Quantization::Fp8;
    const SafeTensors stored{folder};
    const json original = scores(stored, {.type = DType::F32});
    for (const Quantization format : {Quantization::Fp8, Quantization::Int4, Quantization::Int4Group32}) {
        HostWeights rounded{stored};
        for (const std::string& tensor : stored.names()) {
            const bool isHead =
                ofHead != Quantization::None && tensor.ends_with(names.tiedTo.value_or(names.head) + ".weight");
            if (!isHead && !isQuantizedInBlocks(tensor)) continue;
            const TensorShape shape = stored.describe(tensor).shape;
            const bool isTransposed = names.interleavesExperts && shape.rank() == 3;
            rounded.add(tensor, DType::F32, shape,
                        valuesLeft(*context, stored, tensor, isHead ? ofHead : format, isTransposed));
        }
        const json exact = scores(rounded, {.type = DType::F32});
        for (const std::int64_t chunk : {1, 27, 256}) {
            CAPTURE(name, format, chunk);
            const std::vector<float> found =
                scores(stored, {.type = DType::F16, .chunk = chunk, .quantization = format});
            // The CPU rounds Int4's inputs to eight bits, which err a sixteenth as much as four do.
            const double ofInputs = onCpu && format != Quantization::Fp8 ? rootMeanSquare(found, original) / 8 : 0;
            CHECK(rootMeanSquare(found, exact) < 2 * expected["fp16Error"].get<double>() + ofInputs);
            CHECK(rootMeanSquare(found, original) > 5 * expected["fp16Error"].get<double>());
        }
    }
}

TEMPLATE_TEST_CASE("The bundled model agrees with transformers", "[models]", Cpu, Cuda) {
    checkLearnt(TestType::id, "keel-tiny");
}

TEST_CASE("GPT-2 agrees with transformers", "[models][real]") {
    checkLearnt(Cpu::id, "gpt2");
}

TEST_CASE("SmolLM2 agrees with transformers", "[models][real]") {
    checkLearnt(Cpu::id, "smollm2");
}
