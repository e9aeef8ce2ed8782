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

#include "Formats/Support/File.h"
#include "Formats/Support/Json.h"

module Keel.Formats;

import Keel.Compute;

// Each fallback here is the one that transformers gives the family when the key is missing.
namespace keel {
namespace {

using formats::Json;

// Far past any published model, yet small enough that no product of them overflows.
constexpr std::int64_t maxVocabulary = 1 << 24;
constexpr std::int64_t maxWidth = 1 << 20;
constexpr std::int64_t maxContext = 1 << 30;
constexpr std::int64_t maxCount = 4096;  // Of layers, of heads, and of elements in a head.

int readCount(const Json& count, std::int64_t fallback) {
    return static_cast<int>(count.integer(1, maxCount, fallback));
}

float readEpsilon(const Json& epsilon, double fallback) {
    return static_cast<float>(epsilon.number(0, 1, fallback));
}

/// The entry of a table that a string names.
template <class T, std::size_t Size>
T choose(const Json& choice, std::optional<std::string_view> fallback,
         const std::array<std::pair<std::string_view, T>, Size>& table) {
    std::string known;
    for (const auto& [name, value] : table) {
        if (name == choice.text(fallback)) return value;
        known.append(known.empty() ? "" : ", ").append(name);
    }
    choice.refuse("it has " + known);
}

Activation readActivation(const Json& name, std::string_view fallback) {
    constexpr auto activations = std::to_array<std::pair<std::string_view, Activation>>({
        {"silu", Activation::Silu},
        {"swish", Activation::Silu},
        {"relu", Activation::Relu},
        {"gelu", Activation::Gelu},
        {"gelu_python", Activation::Gelu},
        {"gelu_new", Activation::GeluTanh},
        {"gelu_fast", Activation::GeluTanh},
        {"gelu_accurate", Activation::GeluTanh},
        {"gelu_pytorch_tanh", Activation::GeluTanh},
        {"gelu_python_tanh", Activation::GeluTanh},
    });
    return choose(name, fallback, activations);
}

DType readTypeHint(const Json& json) {
    std::string_view name = json.optional("dtype").orElse(json.optional("torch_dtype")).text("");
    if (constexpr std::string_view prefix = "torch."; name.starts_with(prefix)) name.remove_prefix(prefix.size());
    if (name == "bfloat16") return DType::BF16;
    return name == "float16" ? DType::F16 : DType::F32;
}

Rotary readRotary(const Json& json, std::int64_t contextLimit) {
    constexpr auto scalings = std::to_array<std::pair<std::string_view, RotaryScaling>>(
        {{"default", RotaryScaling::None}, {"linear", RotaryScaling::Linear}, {"llama3", RotaryScaling::Llama3}});
    const auto positive = [](const Json& value, std::optional<double> fallback = {}) {
        return value.number(1e-6, 1e15, fallback);
    };

    // Version 4 has rope_scaling beside rope_theta. Version 5 has both in rope_parameters, perhaps by kind of layer.
    Json rope = json["rope_scaling"].isTruthy() ? json["rope_scaling"] : json.optional("rope_parameters");
    if (rope["sliding_attention"].exists() || rope["full_attention"].exists()) {
        rope = rope["full_attention"];
        if (!rope.isObject()) rope.expected("an object");
    }
    const auto setting = [&](std::string_view key) { return rope.optional(key).orElse(json.optional(key)); };
    if (const Json share = setting("partial_rotary_factor"); share.number(0, 1, 1) != 1) share.refuse();

    Rotary rotary{.theta = positive(setting("rope_theta"), 10000),
                  .scaling = choose(rope["rope_type"].orElse(rope["type"]), "default", scalings)};
    if (rotary.scaling != RotaryScaling::None) rotary.factor = positive(rope["factor"]);
    if (rotary.scaling == RotaryScaling::Llama3) {
        rotary.lowFrequencyFactor = positive(rope["low_freq_factor"]);
        rotary.highFrequencyFactor = positive(rope["high_freq_factor"]);
        if (rotary.highFrequencyFactor < rotary.lowFrequencyFactor) {
            rope["high_freq_factor"].expected("at least low_freq_factor");
        }
        constexpr std::string_view original = "original_max_position_embeddings";
        rotary.originalContext = json.optional(original).orElse(rope[original]).integer(1, maxContext, contextLimit);
    }
    return rotary;
}

/// The head size of a model that shares its width out among its heads.
int evenHeadSize(const ModelConfig& config, const Json& heads) {
    if (config.width % config.heads != 0 || config.width / config.heads > maxCount) {
        heads.expected("a count that divides the width, " + std::to_string(config.width) + ", into heads of at most " +
                       std::to_string(maxCount));
    }
    return static_cast<int>(config.width / config.heads);
}

ModelConfig readLlama(const Json& json) {
    ModelConfig config{
        .family = ModelFamily::Llama,
        .vocabulary = json["vocab_size"].integer(1, maxVocabulary, 32000),
        .width = json["hidden_size"].integer(1, maxWidth, 4096),
        .hiddenWidth = json["intermediate_size"].integer(1, maxWidth, 11008),
        .contextLimit = json["max_position_embeddings"].integer(1, maxContext, 2048),
        .layers = readCount(json["num_hidden_layers"], 32),
        .heads = readCount(json["num_attention_heads"], 32),
        .normEpsilon = readEpsilon(json["rms_norm_eps"], 1e-6),
        .activation = readActivation(json["hidden_act"], "silu"),
        .tiedEmbeddings = json.optional("tie_word_embeddings").boolean(false),
        .attentionBias = json.optional("attention_bias").boolean(false),
        .mlpBias = json.optional("mlp_bias").boolean(false),
        .stopIds = {2},
    };
    config.kvHeads = readCount(json.optional("num_key_value_heads"), config.heads);
    if (config.heads % config.kvHeads != 0) {
        json["num_key_value_heads"].expected("a divisor of num_attention_heads, " + std::to_string(config.heads));
    }
    const Json headSize = json.optional("head_dim");
    config.headSize = headSize.exists() ? readCount(headSize, 0) : evenHeadSize(config, json["num_attention_heads"]);
    if (config.headSize % 2 != 0) {
        headSize.orElse(json["hidden_size"])
            .fail("gives heads of size " + std::to_string(config.headSize) + "; rotary embedding needs an even size");
    }
    config.rotary = readRotary(json, config.contextLimit);
    return config;
}

ModelConfig readGpt2(const Json& json) {
    const Json heads = json["num_attention_heads"].orElse(json["n_head"]);
    ModelConfig config{
        .family = ModelFamily::Gpt2,
        .vocabulary = json["vocab_size"].integer(1, maxVocabulary, 50257),
        .width = json["hidden_size"].orElse(json["n_embd"]).integer(1, maxWidth, 768),
        .contextLimit = json["max_position_embeddings"].orElse(json["n_positions"]).integer(1, maxContext, 1024),
        .layers = readCount(json["num_hidden_layers"].orElse(json["n_layer"]), 12),
        .heads = readCount(heads, 12),
        .normEpsilon = readEpsilon(json["layer_norm_epsilon"], 1e-5),
        .activation = readActivation(json["activation_function"], "gelu_new"),
        .tiedEmbeddings = json["tie_word_embeddings"].boolean(true),
        .attentionBias = true,
        .mlpBias = true,
        .scaleScores = json["scale_attn_weights"].boolean(true),
        .scaleScoresByLayer = json["scale_attn_by_inverse_layer_idx"].boolean(false),
        .stopIds = {50256},
    };
    config.hiddenWidth = json.optional("n_inner").integer(1, maxWidth, 4 * config.width);
    config.kvHeads = config.heads;
    config.headSize = evenHeadSize(config, heads);
    return config;
}

/// Settings that transformers honours in any family.
void refuseUnsupported(const Json& json, const ModelConfig& config) {
    if (const Json packing = json["quantization_config"]; packing.isTruthy()) {
        packing.refuse("use the model's unquantized weights");
    }
    for (const char* const key : {"add_cross_attention", "is_encoder_decoder", "pruned_heads", "rope_interleaved",
                                  "attention_chunk_size", "quantization"}) {
        if (json[key].isTruthy()) json[key].refuse();
    }
    if (!json.optional("is_causal").boolean(true)) json["is_causal"].refuse();

    if (const Json kinds = json.optional("layer_types"); kinds.exists()) {
        for (const Json& kind : kinds.elements()) {
            if (kind.text() != "full_attention") kind.refuse();
        }
    } else if (const Json window = json["sliding_window"];
               window.isTruthy() && json.optional("use_sliding_window").boolean(true)) {
        if (window.integer(1, maxContext) < config.contextLimit) window.refuse();
    }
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

}  // namespace

ModelConfig ModelConfig::read(const std::filesystem::path& folder) {
    constexpr auto families = std::to_array<std::pair<std::string_view, ModelConfig (*)(const Json&)>>(
        {{"llama", readLlama}, {"gpt2", readGpt2}});

    const Json json = Json::read(folder / "config.json");
    ModelConfig config = choose(json["model_type"], std::nullopt, families)(json);
    refuseUnsupported(json, config);
    config.type = readTypeHint(json);

    if (json["eos_token_id"].exists()) config.stopIds = readIds(json.optional("eos_token_id"));
    if (const auto generation = folder / "generation_config.json"; formats::isListed(generation)) {
        if (const Json ids = Json::read(generation).optional("eos_token_id"); ids.exists()) {
            config.stopIds = readIds(ids);
        }
    }
    // A small model often keeps its family's stop id, which it can never emit.
    std::erase_if(config.stopIds, [&](std::int32_t id) { return id < 0 || id >= config.vocabulary; });
    return config;
}

}  // namespace keel
