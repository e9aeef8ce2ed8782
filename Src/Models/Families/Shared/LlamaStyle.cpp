module;

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Formats/Limits.h"
#include "Formats/Support/Choices.h"

module Keel.Models;

import :LlamaStyle;

namespace keel {

using namespace formats;

LlamaSizes LlamaSizes::overriddenBy(const JsonValue& config) const {
    LlamaSizes sizes{.vocabulary = config["vocab_size"].integer(1, maxVocabulary, vocabulary),
                     .width = config["hidden_size"].integer(1, maxWidth, width),
                     .mlpWidth = config["intermediate_size"].integer(1, maxWidth, mlpWidth),
                     .contextLimit = config["max_position_embeddings"].integer(1, maxContext, contextLimit),
                     .layers = readCount(config["num_hidden_layers"], layers),
                     .heads = readCount(config["num_attention_heads"], heads),
                     .normEpsilon = readEpsilon(config["rms_norm_eps"], normEpsilon),
                     .tiedEmbeddings = config.optional("tie_word_embeddings").boolean(tiedEmbeddings)};

    const bool isOnePerHead = kvHeads == 0 || config["num_key_value_heads"].exists();  // If it is null.
    sizes.kvHeads = readCount(config.optional("num_key_value_heads"), isOnePerHead ? sizes.heads : kvHeads);
    if (sizes.heads % sizes.kvHeads != 0) {
        config["num_key_value_heads"].expected("a divisor of num_attention_heads, " + std::to_string(sizes.heads));
    }
    const JsonValue given = config.optional("head_dim");
    sizes.headSize = given.exists() || headSize > 0
                         ? readCount(given, headSize)
                         : evenHeadSize(sizes.width, sizes.heads, config["num_attention_heads"]);
    if (sizes.headSize % 2 != 0) {
        given.orElse(config["hidden_size"])
            .fail("gives heads of size " + std::to_string(sizes.headSize) + "; rotary embedding needs an even size");
    }
    return sizes;
}

LayerAttention LayerAttention::read(const JsonValue& config, int layers, const AttentionOptions& full,
                                    std::optional<std::int64_t> window, const std::function<bool(int layer)>& slides,
                                    const std::function<Rotary()>& slidingRotary) {
    constexpr Choices<bool, 2> kinds{{{"full_attention", false}, {"sliding_attention", true}}};
    std::vector<bool> sliding;
    if (const JsonValue types = config.optional("layer_types"); types.exists()) {
        for (const JsonValue& type : types.elements()) {
            sliding.push_back(choose(type, std::nullopt, kinds));
            if (sliding.back() && !window) type.fail("slides, but the configuration has no sliding_window in use");
        }
        if (std::ssize(sliding) != layers) types.expected("one for each of " + std::to_string(layers) + " layers");
    } else {
        for (int layer = 0; layer < layers; ++layer) sliding.push_back(window && slides(layer));
    }

    LayerAttention attention{std::vector(layers, full)};
    if (std::ranges::count(sliding, true) == 0) return attention;
    AttentionOptions windowed = full;
    attention.window = windowed.window = window;
    windowed.rotary = slidingRotary();
    for (int layer = 0; layer < layers; ++layer) {
        if (sliding[layer]) attention.layers[layer] = windowed;
    }
    return attention;
}

std::optional<std::int64_t> readWindowSize(const JsonValue& config) {
    if (config["sliding_window"].exists() && !config.optional("sliding_window").exists()) return std::nullopt;
    return config["sliding_window"].integer(1, maxContext, 4096);
}

LayerAttention readQwenAttention(const JsonValue& config, const LlamaSizes& sizes) {
    const bool usesWindow = config.optional("use_sliding_window").boolean(false);
    const std::int64_t fullLayers = usesWindow ? config["max_window_layers"].integer(0, maxContext, 28) : 0;
    return LayerAttention::read(
        config, sizes.layers, sizes.attention(readRotary(config, sizes.contextLimit)),
        usesWindow ? readWindowSize(config) : std::nullopt, [&](int layer) { return layer >= fullLayers; },
        [&] { return readRotary(config, sizes.contextLimit, "sliding_attention"); });
}

std::int64_t readQwenContextLimit(const JsonValue& config, const LlamaSizes& sizes) {
    const Rotary rotary = readRotary(config, sizes.contextLimit);
    if (rotary.scaling != RotaryScaling::Yarn) return sizes.contextLimit;
    const double reach = std::min<double>(rotary.factor * static_cast<double>(rotary.originalContext), maxContext);
    return std::max(sizes.contextLimit, static_cast<std::int64_t>(reach));
}

Value selfAttention(const Value& x, const std::string& name, const DecoderInputs& in,
                    const SelfAttentionOptions& options) {
    const std::int64_t queryWidth = std::int64_t{options.attention.heads} * options.attention.headSize;
    const std::int64_t keyWidth = std::int64_t{options.attention.kvHeads} * options.attention.headSize;
    const std::vector<Projection> projections{
        {name + ".q_proj", queryWidth}, {name + ".k_proj", keyWidth}, {name + ".v_proj", keyWidth}};
    const Value qkv = joinedLinear(x, name + ".qkv_proj", projections, {.bias = options.qkvBias, .norm = options.norm});
    Value attended = in.attention(qkv, name, options.attention);
    std::optional<Value> residual = options.residual;
    if (options.isLast) attended = in.wanted(attended);
    if (options.isLast && residual) residual = in.wanted(*residual);
    return linear(attended, name + ".o_proj",
                  {.features = x.shape().width(), .bias = options.outputBias, .residual = residual});
}

Value gatedMlp(const Value& x, const std::string& name, const GatedMlpOptions& options) {
    const auto& [width, activation, norm, bias, residual] = options;
    const Value hidden = gatedLinear(x, name + ".gate_proj", name + ".up_proj",
                                     {.features = width, .bias = bias, .activation = activation, .norm = norm});
    return linear(hidden, name + ".down_proj", {.features = x.shape().width(), .bias = bias, .residual = residual});
}

Value llamaBlock(Value x, int layer, const DecoderInputs& in, const LlamaSizes& sizes,
                 const LlamaBlockOptions& options) {
    const std::string block = formatted("layers.{}.", layer);
    x = selfAttention(x, block + "self_attn", in,
                      {.attention = options.attention,
                       .norm = sizes.norm(block + "input_layernorm"),
                       .qkvBias = options.qkvBias,
                       .outputBias = options.outputBias,
                       .residual = x,
                       .isLast = layer + 1 == sizes.layers});
    return gatedMlp(x, block + "mlp",
                    {.width = sizes.mlpWidth,
                     .activation = options.activation,
                     .norm = sizes.norm(block + "post_attention_layernorm"),
                     .bias = options.mlpBias,
                     .residual = x});
}

ModelSpec withLlamaHead(const LlamaSizes& sizes, const Norm& lastNorm, DecoderSpec decoder) {
    CheckpointNames& names = decoder.names;
    names = {.blocks = "layers.",
             .prefixes = {"language_model.model.", "model.language_model.", "language_model.", "model."},
             .head = "lm_head",
             .spellings = {{"language_model.lm_head", "lm_head"}},
             .ignored = {"inv_freq", "cos_cached", "sin_cached"}};
    if (sizes.tiedEmbeddings) names.tiedTo = "embed_tokens";
    decoder.vocabulary = sizes.vocabulary;
    decoder.contextLimit = sizes.contextLimit;
    decoder.head.norm = lastNorm;
    return {.layers = sizes.layers, .decoder = std::move(decoder)};
}

}  // namespace keel
