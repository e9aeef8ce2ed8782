module;

#include <algorithm>
#include <array>
#include <cstdint>
#include <filesystem>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Formats/Config/Settings.h"
#include "Formats/Support/File.h"

module Keel.Formats;

import Keel.Compute;
import :Families;

namespace keel {
namespace {

using namespace formats;

DType readTypeHint(const Json& json, const Json& outer) {
    const auto hintOf = [](const Json& of) { return of.optional("dtype").orElse(of.optional("torch_dtype")); };
    std::string_view name = hintOf(outer).orElse(hintOf(json)).text("");
    if (constexpr std::string_view prefix = "torch."; name.starts_with(prefix)) name.remove_prefix(prefix.size());
    if (name == "bfloat16") return DType::BF16;
    return name == "float16" ? DType::F16 : DType::F32;
}

/// Settings that transformers honours in any family.
void refuseUnsupported(const Json& json, const ModelConfig& config) {
    if (const Json packing = json["quantization_config"]; packing.isTruthy()) {
        packing.refuse("use the model's unquantized weights");
    }
    for (const char* const key : {"add_cross_attention", "is_encoder_decoder", "pruned_heads", "rope_interleaved",
                                  "attention_chunk_size", "quantization", "dual_chunk_attention_config"}) {
        if (json[key].isTruthy()) json[key].refuse();
    }
    if (json.optional("is_causal").boolean(config.isDecoder()) != config.isDecoder()) json["is_causal"].refuse();
}

/// From a number, a list or null.
std::vector<std::int32_t> readIds(const Json& ids) {
    using Limits = std::numeric_limits<std::int32_t>;
    std::vector<std::int32_t> read;
    if (!ids.exists()) return read;
    for (const Json& id : ids.isArray() ? ids.elements() : std::vector{ids}) {
        read.push_back(static_cast<std::int32_t>(id.integer(Limits::min(), Limits::max())));
    }
    return read;
}

/// Each source overrides those before it.
void readStopIds(const std::filesystem::path& folder, const Json& json, const Json& outer, ModelConfig& config) {
    for (const Json& source : {json, outer}) {
        if (source["eos_token_id"].exists()) config.stopIds = readIds(source.optional("eos_token_id"));
    }
    if (const auto generation = folder / "generation_config.json"; isListed(generation)) {
        if (const Json ids = Json::read(generation).optional("eos_token_id"); ids.exists()) {
            config.stopIds = readIds(ids);
        }
    }
    // A small model often keeps its family's stop id, which it can never emit.
    std::erase_if(config.stopIds, [&](std::int32_t id) { return id < 0 || id >= config.vocabulary; });
}

}  // namespace

std::string_view toString(ModelFamily family) noexcept {
    constexpr std::array<std::string_view, 8> names{"llama", "gpt2",   "mistral", "qwen2",
                                                    "qwen3", "gemma3", "bert",    "vit"};
    const auto index = static_cast<std::size_t>(family);
    return index < names.size() ? names[index] : "unknown";
}

ModelConfig ModelConfig::read(const std::filesystem::path& folder) {
    constexpr auto families = std::to_array<std::pair<std::string_view, ModelConfig (*)(const Json&)>>({
        {"llama", readLlama},
        {"gpt2", readGpt2},
        {"mistral", readMistral},
        {"ministral", readMistral},
        {"qwen2", readQwen2},
        {"qwen3", readQwen3},
        {"gemma3_text", readGemma3},
        {"gemma3", readGemma3},
        {"bert", readBert},
        {"vit", readVit},
    });
    const Json outer = Json::read(folder / "config.json");
    const auto readFamily = choose(outer["model_type"], std::nullopt, families);
    // The Gemma that also takes images keeps its decoder's settings apart.
    const Json json = outer["model_type"].text() == "gemma3" ? outer.optional("text_config") : outer;

    ModelConfig config = readFamily(json);
    refuseUnsupported(outer, config);
    refuseUnsupported(json, config);
    config.type = readTypeHint(json, outer);
    config.tiedEmbeddings = outer.optional("tie_word_embeddings").boolean(config.tiedEmbeddings);
    if (config.isDecoder()) readStopIds(folder, json, outer, config);
    if (config.family == ModelFamily::Bert) config.sentence = readSentenceConfig(folder, !config.labels.empty());
    return config;
}

}  // namespace keel
