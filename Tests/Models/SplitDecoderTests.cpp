// Every decoder, split across ranks.

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "Models/SplitModels.h"

using namespace keel;
using namespace keel::test;

namespace {

using Ids = std::vector<std::int32_t>;
using nlohmann::json;
using enum Quantization;

/// Published shapes, with few layers. Each differs from its family's defaults only so.
std::vector<std::string> publishedShapes() {
    return {R"({"model_type": "llama", "vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672,
                "num_attention_heads": 64, "num_key_value_heads": 8, "num_hidden_layers": 2})",
            R"({"model_type": "qwen3_moe", "head_dim": 128, "num_hidden_layers": 2})",
            R"({"model_type": "gpt_oss", "num_local_experts": 32, "num_hidden_layers": 2})",
            R"({"model_type": "qwen3_5_text", "num_hidden_layers": 2, "full_attention_interval": 2})",
            R"({"model_type": "qwen3_5_moe_text", "num_hidden_layers": 2, "full_attention_interval": 2})",
            R"({"model_type": "gemma4_text", "num_hidden_layers": 2})"};
}

}  // namespace

TEST_CASE("Split decoders agree with transformers, in the planned bytes", "[models][split]") {
    const std::string name = GENERATE("llama", "llama-tied-biased", "llama3", "gpt2", "gpt2-options", "mistral",
                                      "mistral3", "qwen2", "qwen3", "qwen3-moe", "qwen3.5", "qwen3.5-moe", "gemma2",
                                      "gemma3", "gemma4", "gemma4-moe", "gemma4-unified", "gpt-oss", "phi3", "smollm3");
    const std::filesystem::path folder = sourcePath("Tests/Data/Models/" + name);
    const json expected = json::parse(readFile(folder / "expected.json"));
    const Ids ids = expected["ids"];
    const Request request{{ids.begin(), ids.begin() + expected["promptLength"].get<int>()},
                          std::ssize(expected["greedy"])};
    for (const int ranks : {2, 3, 4}) {
        CAPTURE(name, ranks);
        const auto context = cpuRanks(ranks);
        {
            Generator generator{*context, folder, {.type = DType::F32, .sequences = 2, .chunk = 32}};
            checkPlannedBytes(generator, ranks);
            CHECK(distance(generator.score(ids), expected["logProbs"]) < 2e-5);
            for (const Completion& completion : generator.generateAll(std::vector(2, request)))
                CHECK(completion.ids == expected["greedy"].get<Ids>());
        }
        Generator generator{*context, folder, {.type = DType::BF16, .chunk = 128}};
        CHECK(distance(generator.score(ids), expected["logProbs"]) <= 1.5 * expected["bf16Error"].get<double>());
    }
}

TEST_CASE("Split quantized folders compute what transformers does from their expansion", "[models][split]") {
    const std::string name =
        GENERATE("fp8-block", "fp8-tensor", "awq", "awq-experts", "gptq", "gptq-order", "gptq-v2", "compressed-fp8",
                 "compressed-fp4", "compressed-int4", "compressed-order", "mxfp4");
    const std::filesystem::path folder = sourcePath("Tests/Data/Quantized/" + name);
    const json expected = json::parse(readFile(folder / "expected.json"));
    for (const int ranks : {2, 3, 4}) {
        CAPTURE(name, ranks);
        const auto context = cpuRanks(ranks);
        const auto errorOf = [&](std::optional<DType> type) {
            Generator generator{*context, folder, {.type = type, .context = 64}};
            checkPlannedBytes(generator, ranks);
            return distance(generator.score(expected["ids"].get<Ids>()), expected["logProbs"]);
        };
        CHECK(errorOf(DType::F32) < 1e-5);
        CHECK(errorOf(std::nullopt) <= 1.5 * expected["errorOnCpu"].get<double>());
    }
}

TEST_CASE("Split decoders that are quantized as they load compute what one rank does", "[models][split]") {
    // Every expert is chosen, since a choice that rounding changed would swamp the other errors.
    const auto [name, patch] = GENERATE(table<std::string, std::string>({
        {"llama-tied-biased", wideLlama},
        {"gpt2", R"({"n_embd": 192, "n_head": 6, "n_inner": 400, "n_layer": 1})"},
        {"phi3", R"({"intermediate_size": 300})"},
        {"qwen3.5-moe", R"({"moe_intermediate_size": 272, "shared_expert_intermediate_size": 144,
            "num_experts_per_tok": 6, "linear_num_key_heads": 3, "linear_num_value_heads": 6})"},
        {"gemma4-moe", R"({"moe_intermediate_size": 272, "intermediate_size": 144, "top_k_experts": 6})"},
    }));
    const WideModel model{name, patch};
    const std::vector<float> unquantized = model.scores(1, None);
    int turn = 0;
    for (const Quantization format : {Fp8, Fp8Block, Int4, Int4Group32, Mxfp4, Nvfp4}) {
        const int ranks = 2 + turn++ % 3;
        CAPTURE(name, toString(format), ranks);
        const std::vector<float> alone = model.scores(1, format);
        // Other scales or groups would differ by as much as quantizing does.
        CHECK(distance(model.scores(ranks, format), alone) < distance(alone, unquantized) / 8);
    }
}

TEST_CASE("Split decoders with an adapter score as they do in PEFT", "[models][split]") {
    const std::string name = GENERATE("patterns", "saved-modules", "tied-embedding", "more-tokens", "transposed");
    CAPTURE(name);
    const std::filesystem::path adapter = sourcePath("Tests/Data/Adapters/" + name);
    const json expected = json::parse(readFile(adapter / "expected.json"));
    const ModelFiles files{sourcePath("Tests/Data/Models/" + expected["base"].get<std::string>()), adapter};
    const auto context = cpuRanks(3);
    Generator generator{*context, files, {.type = DType::F32, .context = 32}};
    CHECK(distance(generator.score(expected["ids"].get<Ids>()), expected["values"]) < 5e-5);
}

TEST_CASE("A split step has two all-reduces in a layer, and pads nothing", "[models][split]") {
    const std::string name = GENERATE("llama", "gpt2-options", "qwen3.5-moe", "gemma4-moe", "gpt-oss");
    CAPTURE(name);
    const auto context = cpuRanks(2);
    Generator generator{*context, sourcePath("Tests/Data/Models/" + name), {.context = 16}};
    const std::vector<NodeProfile> step = generator.profile(Ids{1, 2, 3}).step;
    const auto countOf = [&](std::string_view ending) {
        return std::ranges::count_if(step, [&](const NodeProfile& node) { return node.name.ends_with(ending); });
    };
    CHECK(countOf(".allReduce") == 2 * generator.config().layers + 1);  // One is the embedding's.
    CHECK(countOf(".allGather") == 1);
    CHECK(countOf(".padded") == 0);
}

TEST_CASE("Published shapes divide their weights and their caches among the cards", "[models][split]") {
    for (const std::string& shape : publishedShapes()) {
        const ModelConfig model = ModelConfig::fromJson(shape);
        for (const Quantization format : {None, Fp8, Int4, Mxfp4}) {
            const auto footprintOf = [&](Rank rank) {
                DeviceSpec card = DeviceSpec::named("h100");
                card.rank = rank;
                return Generator::footprint(card, model,
                                            {.type = DType::BF16, .context = 2048, .chunk = 2, .quantization = format});
            };
            const Footprint alone = footprintOf({});
            for (const int ranks : {2, 4, 8}) {
                CAPTURE(model.modelType, toString(format), ranks);
                const Footprint first = footprintOf({0, ranks});
                CHECK(first.weights * ranks >= alone.weights);
                const bool hasFourBlocks = model.modelType == "qwen3_5_moe_text" && (format == Int4 || format == Mxfp4);
                CHECK(first.weights * (hasFourBlocks ? std::min(ranks, 4) : ranks) < alone.weights * 5 / 4);
                CHECK(first.state < alone.state / 2 + 4096);
            }
        }
    }
}

TEST_CASE("CUDA's kernels take uneven and narrow shares of the published shapes", "[models][split]") {
    for (const std::string& shape : publishedShapes()) {
        const ModelConfig model = ModelConfig::fromJson(shape);
        for (const Rank rank : {Rank{0, 3}, Rank{0, 8}}) {
            const auto context = contextOn(Cuda::id);
            detail::joinAbsentRanks(*context, rank);
            for (const Quantization format : {None, Fp8, Fp8Block, Int4, Int4Group32, Mxfp4, Nvfp4}) {
                CAPTURE(model.modelType, toString(format), rank.count);
                const GeneratorOptions options{
                    .type = DType::BF16, .context = 512, .sequences = 4, .quantization = format};
                CHECK_NOTHROW(Generator{*context, model, RandomWeights{}, options}.warmUp());
            }
        }
    }
}
