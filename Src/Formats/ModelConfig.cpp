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
#include "Formats/Support/Advice.h"
#include "Formats/Support/File.h"

module Keel.Formats;

import Keel.Compute;
import :Families;

namespace keel {
namespace {

using namespace formats;

struct Family {
    ModelConfig (*read)(const Json&);
    std::string_view classPrefix;  ///< Of its classes in transformers.
};

/// By model_type.
constexpr auto families = std::to_array<std::pair<std::string_view, Family>>({
    {"llama", {readLlama, "Llama"}},
    {"gpt2", {readGpt2, "GPT2"}},
    {"mistral", {readMistral, "Mistral"}},
    {"ministral", {readMistral, "Ministral"}},
    {"qwen2", {readQwen2, "Qwen2"}},
    {"qwen3", {readQwen3, "Qwen3"}},
    {"gemma3_text", {readGemma3, "Gemma3Text"}},
    {"gemma3", {readGemma3, "Gemma3"}},
    {"bert", {readBert, "Bert"}},
    {"vit", {readVit, "ViT"}},
});

DType readTypeHint(const Json& json, const Json& outer) {
    const auto hintOf = [](const Json& of) { return of.optional("dtype").orElse(of.optional("torch_dtype")); };
    std::string_view name = hintOf(outer).orElse(hintOf(json)).text("");
    if (constexpr std::string_view prefix = "torch."; name.starts_with(prefix)) name.remove_prefix(prefix.size());
    if (name == "bfloat16") return DType::BF16;
    return name == "float16" ? DType::F16 : DType::F32;
}

/// Whether transformers has a class of this name, such as "modeling.LlamaForCausalLM", in a family that Keel runs.
bool isStockClass(std::string_view name) {
    name.remove_prefix(name.rfind('.') + 1);
    for (const auto& [type, family] : families) {
        if (!name.starts_with(family.classPrefix)) continue;
        const std::string_view task = name.substr(family.classPrefix.size());
        if (task == "Model" || task == "LMHeadModel" || task.starts_with("For")) return true;
    }
    return false;
}

void refuseOwnCode(const Json& classes) {
    if (!classes.isTruthy()) return;
    for (const auto& [key, name] : classes.members()) {
        if (key.starts_with("AutoModel") && !isStockClass(name.text()))
            name.refuse("that architecture is the folder's own code, which Keel cannot run");
    }
}

/// transformers goes by the model's type alone, and so runs a class that it lacks as if it were the plain one.
void refuseUnknownClasses(const Json& classes) {
    if (!classes.isTruthy()) return;
    for (const Json& name : classes.elements()) {
        if (!isStockClass(name.text())) name.refuse("if it is a plain model of its type, remove this key");
    }
}

/// Settings that transformers honours in any family.
void refuseUnsupported(const Json& json, const ModelConfig& config) {
    refuseOwnCode(json["auto_map"]);
    for (const char* const key : {"quantization_config", "quantization"}) {
        const Json packing = json[key];
        if (!packing.isTruthy()) continue;
        const bool namesMethod = packing.isObject() && packing["quant_method"].exists();
        (namesMethod ? packing["quant_method"] : packing)
            .refuse("the weights are already quantized, so use the model's original ones");
    }
    if (const Json file = json.optional("transformers_weights");
        file.exists() && file.text() != "model.safetensors" && file.text() != "model.safetensors.index.json") {
        file.refuse("rename the file to model.safetensors, and remove this key");
    }
    for (const char* const key : {"add_cross_attention", "is_encoder_decoder", "pruned_heads", "rope_interleaved",
                                  "attention_chunk_size", "dual_chunk_attention_config"}) {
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
    if (const std::string advice = isListed(folder / "config.json") ? "" : adviceOnForm(folder); !advice.empty()) {
        fail(folder, "has no config.json" + advice);
    }
    const Json outer = Json::read(folder / "config.json");
    const Family family = choose(outer["model_type"], std::nullopt, families);
    // The Gemma that also takes images keeps its decoder's settings apart.
    const Json json = outer["model_type"].text() == "gemma3" ? outer.optional("text_config") : outer;

    ModelConfig config = family.read(json);
    refuseUnsupported(outer, config);
    refuseUnsupported(json, config);
    refuseUnknownClasses(outer["architectures"]);
    config.type = readTypeHint(json, outer);
    config.tiedEmbeddings = outer.optional("tie_word_embeddings").boolean(config.tiedEmbeddings);
    if (config.isDecoder()) readStopIds(folder, json, outer, config);
    if (config.family == ModelFamily::Bert) config.sentence = readSentenceConfig(folder, !config.labels.empty());
    return config;
}

}  // namespace keel
