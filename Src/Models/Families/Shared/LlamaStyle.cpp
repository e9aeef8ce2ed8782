module;

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Formats/Limits.h"
#include "Formats/Support/Choices.h"

module Keel.Models;

import :LlamaStyle;
import :RotarySettings;

namespace keel {

using namespace formats;

LlamaSizes LlamaSizes::overriddenBy(const JsonValue& config) const {
    LlamaSizes sizes{.vocabulary = config["vocab_size"].integer(1, maxVocabulary, vocabulary),
                     .width = config["hidden_size"].integer(1, maxWidth, width),
                     .mlpWidth = config["intermediate_size"].integer(1, maxWidth, mlpWidth),
                     .contextLimit = config["max_position_embeddings"].integer(1, maxContext, contextLimit),
                     .layers = readCount(config["num_hidden_layers"], layers),
                     .heads = readCount(config["num_attention_heads"], heads),
                     .headSize = headSize,
                     .normEpsilon = readEpsilon(config["rms_norm_eps"], normEpsilon),
                     .gainOffset = gainOffset,
                     .theta = readTheta(config.optional("rope_theta"), theta),
                     .tiedEmbeddings = config.optional("tie_word_embeddings").boolean(tiedEmbeddings)};

    const bool isOnePerHead = kvHeads == 0 || config["num_key_value_heads"].exists();  // If it is null.
    sizes.kvHeads = isOnePerHead ? sizes.heads : kvHeads;
    if (headSize == 0 && !config.optional("head_dim").exists())
        sizes.headSize = evenHeadSize(sizes.width, sizes.heads, config["num_attention_heads"]);
    return sizes.withHeadsOf(config.optional("num_key_value_heads"), config.optional("head_dim"));
}

LlamaSizes LlamaSizes::withHeadsOf(const JsonValue& keyHeads, const JsonValue& size) const {
    LlamaSizes sizes = *this;
    sizes.kvHeads = readCount(keyHeads, kvHeads);
    sizes.headSize = readCount(size, headSize);
    if (heads % sizes.kvHeads != 0) keyHeads.expected(formatted("a divisor of num_attention_heads, {}", heads));
    if (sizes.headSize % 2 != 0) {
        size.fail(formatted("{} heads of size {}; rotary embedding needs an even size",
                            size.exists() ? "gives" : "is missing, so hidden_size gives", sizes.headSize));
    }
    return sizes;
}

std::vector<bool> readLayerTypes(const JsonValue& config, int layers, std::string_view type,
                                 const std::function<bool(int layer)>& rule) {
    const Choices<bool, 2> kinds{{{"full_attention", false}, {type, true}}};
    std::vector<bool> areOfType;
    if (const JsonValue types = config.optional("layer_types"); types.exists()) {
        for (const JsonValue& one : types.elements()) areOfType.push_back(choose(one, std::nullopt, kinds));
        if (std::ssize(areOfType) != layers) types.expected(formatted("one for each of {} layers", layers));
    } else {
        for (int layer = 0; layer < layers; ++layer) areOfType.push_back(rule(layer));
    }
    return areOfType;
}

LayerAttention readAttention(const JsonValue& config, const LlamaSizes& sizes, std::optional<std::int64_t> window,
                             const std::function<bool(int layer)>& slides,
                             const std::function<Rotary(std::string_view layerType)>& rotaryOf) {
    const auto optionsOf = [&](std::string_view type) {
        return sizes.attention(rotaryOf ? rotaryOf(type) : sizes.rotaryReader().read(config, findRope(config, type)));
    };
    LayerAttention attention(sizes.layers, optionsOf("full_attention"));
    const std::vector<bool> sliding =
        readLayerTypes(config, sizes.layers, "sliding_attention", [&](int layer) { return window && slides(layer); });
    for (int layer = 0; layer < sizes.layers; ++layer) {
        if (!sliding[layer]) continue;
        if (!window)
            config["layer_types"].elements()[layer].fail("slides, but the configuration has no sliding_window in use");
        attention[layer] = optionsOf("sliding_attention");
        attention[layer].window = window;
    }
    return attention;
}

LayerAttention readUniformAttention(const JsonValue& config, const LlamaSizes& sizes,
                                    std::optional<std::int64_t> window, const Rotary& rotary) {
    LayerAttention attention = readAttention(
        config, sizes, window, [](int /*layer*/) { return true; }, [&](std::string_view /*type*/) { return rotary; });
    if (std::ranges::any_of(attention, [&](const AttentionOptions& layer) { return layer.window != window; }))
        config["layer_types"].unsupported("in this family, sliding_window is for every layer");
    return attention;
}

LayerAttention withHeadNorms(LayerAttention attention, const LlamaSizes& sizes) {
    for (int layer = 0; AttentionOptions& options : attention) {
        const std::string self = formatted("layers.{}.self_attn.", layer++);
        options.queryNorm = sizes.norm(self + "q_norm");
        options.keyNorm = sizes.norm(self + "k_norm");
    }
    return attention;
}

std::optional<std::int64_t> readWindowSize(const JsonValue& config, std::optional<std::int64_t> usual) {
    if (!config["sliding_window"].exists()) return usual;
    const JsonValue size = config.optional("sliding_window");
    return size.exists() ? std::optional{size.integer(1, maxContext)} : std::nullopt;
}

std::optional<float> readSoftCap(const JsonValue& config, std::string_view key, std::optional<float> usual) {
    if (!config[key].exists()) return usual;
    const JsonValue cap = config.optional(key);
    return cap.exists() ? std::optional{static_cast<float>(cap.number(1e-6, 1e15))} : std::nullopt;
}

LayerAttention readQwenAttention(const JsonValue& config, const LlamaSizes& sizes) {
    const bool usesWindow = config.optional("use_sliding_window").boolean(false);
    const std::int64_t fullLayers = usesWindow ? config["max_window_layers"].integer(0, maxContext, 28) : 0;
    return readAttention(config, sizes, usesWindow ? readWindowSize(config) : std::nullopt,
                         [&](int layer) { return layer >= fullLayers; });
}

LlamaSizes withQwenContext(LlamaSizes sizes, const LayerAttention& attention) {
    for (const AttentionOptions& layer : attention) {
        if (!layer.rotary || layer.rotary->scaling != RotaryScaling::Yarn) continue;
        const double reach = layer.rotary->factor * static_cast<double>(layer.rotary->originalContext);
        sizes.contextLimit =
            std::max(sizes.contextLimit, static_cast<std::int64_t>(std::min<double>(reach, maxContext)));
    }
    return sizes;
}

ModelSpec withLlamaHead(const LlamaSizes& sizes, const LayerAttention& attention, DecoderSpec decoder) {
    CheckpointNames& names = decoder.names;
    names.blocks = "layers.";
    names.prefixes = {"language_model.model.", "model.language_model.", "language_model.", "model."};
    names.head = "lm_head";
    names.spellings.emplace_back("language_model.lm_head", "lm_head");
    names.ignored.insert(names.ignored.end(), {"inv_freq", "cos_cached", "sin_cached"});
    if (sizes.tiedEmbeddings) names.tiedTo = "embed_tokens";
    decoder.vocabulary = sizes.vocabulary;
    decoder.contextLimit = sizes.contextLimit;
    decoder.head.norm = sizes.norm("norm");
    decoder.head.splitsVocabulary = true;
    for (const AttentionOptions& layer : attention) {
        if (layer.window) decoder.window = layer.window;
        if (!layer.rotary || layer.rotary->scaling != RotaryScaling::LongRope) continue;
        if (decoder.shortContext.value_or(layer.rotary->originalContext) != layer.rotary->originalContext)
            throw std::runtime_error("LongRoPE needs one original_max_position_embeddings for every type of layer");
        decoder.shortContext = layer.rotary->originalContext;
    }
    return {.layers = sizes.layers, .decoder = std::move(decoder)};
}

JsonValue textSettingsOf(const JsonValue& whole) {
    return whole["model_type"].text().ends_with("_text") ? whole : whole.optional("text_config");
}

ModelSpec asTextPartOf(const JsonValue& whole, ModelSpec spec) {
    std::optional<std::string>& tiedTo = spec.decoder.value().names.tiedTo;
    const bool isTied = whole.optional("tie_word_embeddings").boolean(tiedTo.has_value());
    tiedTo = isTied ? std::optional<std::string>{"embed_tokens"} : std::nullopt;
    if (whole["vision_config"].isObject()) spec.omitted.emplace_back("vision");
    if (whole["audio_config"].isObject()) spec.omitted.emplace_back("audio");
    if (textSettingsOf(whole)["mtp_num_hidden_layers"].isTruthy()) spec.omitted.emplace_back("multi-token prediction");
    return spec;
}

}  // namespace keel
