// Qwen3 normalizes each query head and each key head.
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

struct Qwen3 {
    Value operator()(const DecoderInputs& in) const {
        Value x = embedding(in.tokens, "embed_tokens", {sizes.vocabulary, sizes.width, in.type});
        for (int layer = 0; layer < sizes.layers; ++layer) {
            const std::string block = formatted("layers.{}.", layer);
            AttentionOptions options = attention.layers[layer];
            options.queryNorm = sizes.norm(block + "self_attn.q_norm");
            options.keyNorm = sizes.norm(block + "self_attn.k_norm");
            x = llamaBlock(x, layer, in, sizes,
                           {.attention = options,
                            .activation = activation,
                            .qkvBias = attentionBias,
                            .outputBias = attentionBias});
        }
        return x;
    }

    LlamaSizes sizes;
    Activation activation;
    LayerAttention attention;
    bool attentionBias;
};

ModelSpec readQwen3(const JsonValue& config) {
    constexpr LlamaSizes defaults{.vocabulary = 151936,
                                  .width = 4096,
                                  .mlpWidth = 22016,
                                  .contextLimit = 32768,
                                  .layers = 32,
                                  .heads = 32,
                                  .kvHeads = 32,
                                  .headSize = 128};
    LlamaSizes sizes = defaults.overriddenBy(config);
    const Qwen3 model{.sizes = sizes,
                      .activation = readActivation(config["hidden_act"], "silu"),
                      .attention = readQwenAttention(config, sizes),
                      .attentionBias = config.optional("attention_bias").boolean(false)};
    sizes.contextLimit = readQwenContextLimit(config, sizes);
    return withLlamaHead(sizes, sizes.norm("norm"), {.window = model.attention.window, .hidden = model});
}

}  // namespace

ModelFamily qwen3Family() {
    return {.modelTypes = {"qwen3"}, .classPrefixes = {"Qwen3"}, .read = readQwen3};
}

}  // namespace keel
