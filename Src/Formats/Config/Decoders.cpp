module;

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Formats/Config/Settings.h"

module Keel.Formats;

import Keel.Compute;
import :Families;

namespace keel::formats {
namespace {

constexpr std::int64_t usualWindow = 4096;

double readTheta(const Json& theta, double fallback) {
    return theta.number(1e-6, 1e15, fallback);
}

/// Fills in what Llama and its relatives spell alike, over a family's defaults. Zero key heads, or a head size of zero,
/// follow from the other sizes.
ModelConfig readLlamaSizes(const Json& json, ModelConfig config) {
    config.vocabulary = json["vocab_size"].integer(1, maxVocabulary, config.vocabulary);
    config.width = json["hidden_size"].integer(1, maxWidth, config.width);
    config.hiddenWidth = json["intermediate_size"].integer(1, maxWidth, config.hiddenWidth);
    config.contextLimit = json["max_position_embeddings"].integer(1, maxContext, config.contextLimit);
    config.layers = readCount(json["num_hidden_layers"], config.layers);
    config.heads = readCount(json["num_attention_heads"], config.heads);
    config.normEpsilon = readEpsilon(json["rms_norm_eps"], 1e-6);
    config.tiedEmbeddings = json.optional("tie_word_embeddings").boolean(config.tiedEmbeddings);

    const bool isOnePerHead = config.kvHeads == 0 || json["num_key_value_heads"].exists();  // If it is null.
    config.kvHeads = readCount(json.optional("num_key_value_heads"), isOnePerHead ? config.heads : config.kvHeads);
    if (config.heads % config.kvHeads != 0) {
        json["num_key_value_heads"].expected("a divisor of num_attention_heads, " + std::to_string(config.heads));
    }
    const Json headSize = json.optional("head_dim");
    config.headSize = headSize.exists() || config.headSize > 0
                          ? readCount(headSize, config.headSize)
                          : evenHeadSize(config.width, config.heads, json["num_attention_heads"]);
    if (config.headSize % 2 != 0) {
        headSize.orElse(json["hidden_size"])
            .fail("gives heads of size " + std::to_string(config.headSize) + "; rotary embedding needs an even size");
    }
    return config;
}

Rotary readSharedRotary(const Json& json, const ModelConfig& config, std::string_view layerKind = "full_attention") {
    return readRotary(json, findRope(json, layerKind), readTheta(json.optional("rope_theta"), 10000),
                      config.contextLimit);
}

ModelConfig readLlamaBlock(const Json& json, ModelConfig defaults) {
    ModelConfig config = readLlamaSizes(json, std::move(defaults));
    config.activation = readActivation(json["hidden_act"], "silu");
    config.rotary = readSharedRotary(json, config);
    return config;
}

/// A missing size is the usual one, and null is no window.
std::optional<std::int64_t> readWindowSize(const Json& json) {
    if (json["sliding_window"].exists() && !json.optional("sliding_window").exists()) return std::nullopt;
    return json["sliding_window"].integer(1, maxContext, usualWindow);
}

/// `layer_types` overrides the family's rule for which layers slide.
template <class Rule>
std::optional<SlidingWindow> readWindow(const Json& json, int layers, std::optional<std::int64_t> tokens, Rule slides) {
    constexpr Choices<bool, 2> kinds{{{"full_attention", false}, {"sliding_attention", true}}};
    SlidingWindow window{.tokens = tokens.value_or(0)};
    if (const Json types = json.optional("layer_types"); types.exists()) {
        for (const Json& type : types.elements()) {
            window.layers.push_back(choose(type, std::nullopt, kinds));
            if (window.layers.back() && !tokens)
                type.fail("slides, but the configuration has no sliding_window in use");
        }
        if (std::ssize(window.layers) != layers)
            types.expected("one for each of " + std::to_string(layers) + " layers");
    } else {
        for (int layer = 0; layer < layers; ++layer) window.layers.push_back(tokens && slides(layer));
    }
    if (std::ranges::count(window.layers, true) == 0) return std::nullopt;
    return window;
}

/// For families without windows, whose caches in transformers would honour one all the same.
void refuseWindow(const Json& json, const ModelConfig& config) {
    if (const Json kinds = json.optional("layer_types"); kinds.exists()) {
        for (const Json& kind : kinds.elements()) {
            if (kind.text() != "full_attention") kind.refuse();
        }
    } else if (const Json window = json["sliding_window"];
               window.isTruthy() && json.optional("use_sliding_window").boolean(true)) {
        if (window.integer(1, maxContext) < config.contextLimit) window.refuse();
    }
}

ModelConfig readQwen(const Json& json, ModelFamily family, int headSize) {
    ModelConfig config = readLlamaBlock(json, {.family = family,
                                               .vocabulary = 151936,
                                               .width = 4096,
                                               .hiddenWidth = 22016,
                                               .contextLimit = 32768,
                                               .layers = 32,
                                               .heads = 32,
                                               .kvHeads = 32,
                                               .headSize = headSize});
    const bool usesWindow = json.optional("use_sliding_window").boolean(false);
    const std::int64_t fullLayers = usesWindow ? json["max_window_layers"].integer(0, maxContext, 28) : 0;
    config.window = readWindow(json, config.layers, usesWindow ? readWindowSize(json) : std::nullopt,
                               [&](int layer) { return layer >= fullLayers; });
    if (config.window) config.window->rotary = readSharedRotary(json, config, "sliding_attention");

    // Qwen's recipe for long texts adds YaRN to the file, and leaves max_position_embeddings as it was.
    if (const Rotary& rotary = config.rotary.value(); rotary.scaling == RotaryScaling::Yarn) {
        const double reach = std::min<double>(rotary.factor * static_cast<double>(rotary.originalContext), maxContext);
        config.contextLimit = std::max(config.contextLimit, static_cast<std::int64_t>(reach));
    }
    return config;
}

}  // namespace

ModelConfig readLlama(const Json& json) {
    ModelConfig config = readLlamaBlock(json, {.family = ModelFamily::Llama,
                                               .vocabulary = 32000,
                                               .width = 4096,
                                               .hiddenWidth = 11008,
                                               .contextLimit = 2048,
                                               .layers = 32,
                                               .heads = 32,
                                               .attentionBias = json.optional("attention_bias").boolean(false),
                                               .mlpBias = json.optional("mlp_bias").boolean(false),
                                               .stopIds = {2}});
    refuseWindow(json, config);
    return config;
}

ModelConfig readMistral(const Json& json) {
    ModelConfig config = readLlamaBlock(json, {.family = ModelFamily::Mistral,
                                               .vocabulary = 32000,
                                               .width = 4096,
                                               .hiddenWidth = 14336,
                                               .contextLimit = 131072,
                                               .layers = 32,
                                               .heads = 32,
                                               .kvHeads = 8,
                                               .stopIds = {2}});
    config.window = readWindow(json, config.layers, readWindowSize(json), [](int) { return true; });
    if (config.window) config.window->rotary = readSharedRotary(json, config, "sliding_attention");
    return config;
}

ModelConfig readQwen2(const Json& json) {
    ModelConfig config = readQwen(json, ModelFamily::Qwen2, 0);
    config.qkvBias = true;
    return config;
}

ModelConfig readQwen3(const Json& json) {
    ModelConfig config = readQwen(json, ModelFamily::Qwen3, 128);
    config.attentionBias = json.optional("attention_bias").boolean(false);
    config.headNorms = true;
    return config;
}

ModelConfig readGemma3(const Json& json) {
    for (const char* const key : {"attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"}) {
        if (json[key].isTruthy()) json[key].refuse();
    }
    ModelConfig config = readLlamaSizes(
        json, {.family = ModelFamily::Gemma3,
               .vocabulary = 262208,
               .width = 2304,
               .hiddenWidth = 9216,
               .contextLimit = 131072,
               .layers = 26,
               .heads = 8,
               .kvHeads = 4,
               .headSize = 256,
               .activation = readActivation(json["hidden_activation"], "gelu_pytorch_tanh"),
               .tiedEmbeddings = true,
               .attentionBias = json.optional("attention_bias").boolean(false),
               .stopIds = {1},
               .headNorms = true,
               .scoreScale = static_cast<float>(1 / std::sqrt(json["query_pre_attn_scalar"].number(1e-6, 1e15, 256)))});

    // Each kind of layer has its own rotation, and rope_scaling is the full layers' alone.
    const Json ropes = json.optional("rope_parameters");
    if (const Json stray = ropes["rope_type"].orElse(ropes["rope_theta"]); stray.exists()) {
        stray.fail("belongs under full_attention or sliding_attention");
    }
    const Json full = ropes.optional("full_attention");
    const double theta = readTheta(full.optional("rope_theta").orElse(json.optional("rope_theta")), 1e6);
    config.rotary =
        readRotary(json, json["rope_scaling"].isTruthy() ? json["rope_scaling"] : full, theta, config.contextLimit);

    const int period = readCount(json.optional("sliding_window_pattern"), 6);
    config.window =
        readWindow(json, config.layers, readWindowSize(json), [&](int layer) { return (layer + 1) % period != 0; });
    if (config.window) {
        config.window->rotary = readRotary(json, ropes.optional("sliding_attention"),
                                           readTheta(json.optional("rope_local_base_freq"), 1e4), config.contextLimit);
    }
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
    config.headSize = evenHeadSize(config.width, config.heads, heads);
    refuseWindow(json, config);
    return config;
}

}  // namespace keel::formats
