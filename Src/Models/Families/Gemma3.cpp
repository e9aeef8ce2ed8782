// The decoder of Gemma 3, which normalizes each branch once more on its way back into the residual stream.
// EmbeddingGemma is the same, with attention that looks both ways.
module;

#include <cmath>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "Common/Format.h"

module Keel.Models;

import :DecoderAsEncoder;
import :LlamaStyle;

namespace keel {
namespace {

struct Gemma3 {
    Value operator()(const DecoderInputs& in) const {
        const auto scale = static_cast<float>(std::sqrt(sizes.width));
        Value x = embedding(in.tokens, "embed_tokens",
                            {.entries = sizes.vocabulary, .width = sizes.width, .type = in.type, .scale = scale});
        for (int layer = 0; layer < sizes.layers; ++layer) {
            const std::string block = formatted("layers.{}.", layer);
            AttentionOptions options = attention.layers[layer];
            options.queryNorm = norm(block + "self_attn.q_norm");
            options.keyNorm = norm(block + "self_attn.k_norm");
            const bool isLast = layer + 1 == sizes.layers;
            const Value attended = selfAttention(x, block + "self_attn", in,
                                                 {.attention = options,
                                                  .norm = norm(block + "input_layernorm"),
                                                  .qkvBias = attentionBias,
                                                  .outputBias = attentionBias,
                                                  .isLast = isLast});
            x = normalizeAndAdd(attended, norm(block + "post_attention_layernorm"), isLast ? in.wanted(x) : x);

            const Value mixed = gatedMlp(
                x, block + "mlp",
                {.width = sizes.mlpWidth, .activation = activation, .norm = norm(block + "pre_feedforward_layernorm")});
            x = normalizeAndAdd(mixed, norm(block + "post_feedforward_layernorm"), x);
        }
        return x;
    }

    /// Its gains are stored less one.
    Norm norm(std::string name) const { return {std::move(name), NormKind::Rms, sizes.normEpsilon, 1}; }

    LlamaSizes sizes;
    Activation activation;
    LayerAttention attention;
    bool attentionBias;
};

/// Each type of layer has its own rotary embedding, and rope_scaling is the full layers' alone.
LayerAttention readAttention(const JsonValue& config, const LlamaSizes& sizes) {
    const JsonValue ropes = config.optional("rope_parameters");
    if (const JsonValue stray = ropes["rope_type"].orElse(ropes["rope_theta"]); stray.exists()) {
        stray.fail("belongs under full_attention or sliding_attention");
    }
    const JsonValue rope = ropes.optional("full_attention");
    const double theta = readTheta(rope.optional("rope_theta").orElse(config.optional("rope_theta")), 1e6);
    const JsonValue scaling = config["rope_scaling"].isTruthy() ? config["rope_scaling"] : rope;
    AttentionOptions full = sizes.attention(readRotary(config, scaling, theta, sizes.contextLimit));
    full.scale = static_cast<float>(1 / std::sqrt(config["query_pre_attn_scalar"].number(1e-6, 1e15, 256)));

    const int period = readCount(config.optional("sliding_window_pattern"), 6);
    const auto slides = [&](int layer) { return (layer + 1) % period != 0; };
    return LayerAttention::read(config, sizes.layers, full, readWindowSize(config), slides, [&] {
        const double localTheta = readTheta(config.optional("rope_local_base_freq"), 1e4);
        return readRotary(config, ropes.optional("sliding_attention"), localTheta, sizes.contextLimit);
    });
}

ModelSpec readGemma3(const JsonValue& whole) {
    // The Gemma that also takes images keeps its decoder's settings apart.
    const JsonValue config = whole["model_type"].text() == "gemma3" ? whole.optional("text_config") : whole;
    for (const char* const key : {"attn_logit_softcapping", "final_logit_softcapping"}) {
        if (config[key].isTruthy()) config[key].unsupported();
    }
    constexpr LlamaSizes defaults{.vocabulary = 262208,
                                  .width = 2304,
                                  .mlpWidth = 9216,
                                  .contextLimit = 131072,
                                  .layers = 26,
                                  .heads = 8,
                                  .kvHeads = 4,
                                  .headSize = 256,
                                  .tiedEmbeddings = true};
    LlamaSizes sizes = defaults.overriddenBy(config);
    sizes.tiedEmbeddings = whole.optional("tie_word_embeddings").boolean(sizes.tiedEmbeddings);
    const Gemma3 model{.sizes = sizes,
                       .activation = readActivation(config["hidden_activation"], "gelu_pytorch_tanh"),
                       .attention = readAttention(config, sizes),
                       .attentionBias = config.optional("attention_bias").boolean(false)};
    ModelSpec spec =
        withLlamaHead(sizes, model.norm("norm"), {.window = model.attention.window, .stopIds = {1}, .hidden = model});
    if (!config.optional("use_bidirectional_attention").boolean(false)) return spec;
    return {.layers = spec.layers, .textEncoder = encoderOf(spec.decoder.value(), whole, attendBothWays)};
}

}  // namespace

ModelFamily gemma3Family() {
    return {.modelTypes = {"gemma3_text", "gemma3"}, .classPrefixes = {"Gemma3Text", "Gemma3"}, .read = readGemma3};
}

}  // namespace keel
