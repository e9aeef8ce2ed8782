module;

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "Common/Format.h"

module Keel.Models;

import :LlamaStyle;

namespace keel {
namespace {

struct Llama {
    Value operator()(const DecoderInputs& in) const {
        Value x = embedding(in.tokens, "embed_tokens", {sizes.vocabulary, sizes.width, in.type});
        for (int layer = 0; layer < sizes.layers; ++layer) {
            const std::string block = formatted("layers.{}.", layer);
            x = selfAttention(x, block + "self_attn", in,
                              {.attention = attention,
                               .norm = sizes.norm(block + "input_layernorm"),
                               .qkvBias = attentionBias,
                               .outputBias = attentionBias,
                               .residual = x});
            x = gatedMlp(x, block + "mlp",
                         {.width = sizes.mlpWidth,
                          .activation = activation,
                          .norm = sizes.norm(block + "post_attention_layernorm"),
                          .bias = mlpBias,
                          .residual = x});
        }
        return x;
    }

    LlamaSizes sizes;
    Activation activation;
    AttentionOptions attention;
    bool attentionBias;
    bool mlpBias;
};

ModelSpec readLlama(const JsonValue& config) {
    constexpr LlamaSizes defaults{
        .vocabulary = 32000, .width = 4096, .mlpWidth = 11008, .contextLimit = 2048, .layers = 32, .heads = 32};
    const LlamaSizes sizes = defaults.overriddenBy(config);
    const Llama model{.sizes = sizes,
                      .activation = readActivation(config["hidden_act"], "silu"),
                      .attention = sizes.attention(readRotary(config, sizes.contextLimit)),
                      .attentionBias = config.optional("attention_bias").boolean(false),
                      .mlpBias = config.optional("mlp_bias").boolean(false)};
    requireFullAttention(config, sizes.contextLimit);
    return withLlamaHead(sizes, sizes.norm("norm"), {.stopIds = {2}, .hidden = model});
}

}  // namespace

ModelFamily llamaFamily() {
    return {.modelTypes = {"llama"}, .classPrefixes = {"Llama"}, .read = readLlama};
}

}  // namespace keel
