module;

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

module Keel.Models;

import :LlamaStyle;

namespace keel {
namespace {

struct Llama {
    Value operator()(const DecoderInputs& in) const {
        Value x = embedding(in.tokens, "embed_tokens", {sizes.vocabulary, sizes.width, in.type});
        for (int layer = 0; layer < sizes.layers; ++layer) {
            x = llamaBlock(x, layer, in, sizes, block);
        }
        return x;
    }

    LlamaSizes sizes;
    LlamaBlockOptions block;
};

ModelSpec readLlama(const JsonValue& config) {
    constexpr LlamaSizes defaults{
        .vocabulary = 32000, .width = 4096, .mlpWidth = 11008, .contextLimit = 2048, .layers = 32, .heads = 32};
    const LlamaSizes sizes = defaults.overriddenBy(config);
    const bool attentionBias = config.optional("attention_bias").boolean(false);
    const Llama model{sizes,
                      {.attention = sizes.attention(readRotary(config, sizes.contextLimit)),
                       .activation = readActivation(config["hidden_act"], "silu"),
                       .qkvBias = attentionBias,
                       .outputBias = attentionBias,
                       .mlpBias = config.optional("mlp_bias").boolean(false)}};
    requireFullAttention(config, sizes.contextLimit);
    return withLlamaHead(sizes, sizes.norm("norm"), {.stopIds = {2}, .hidden = model});
}

}  // namespace

ModelFamily llamaFamily() {
    return {.modelTypes = {"llama"}, .classPrefixes = {"Llama"}, .read = readLlama};
}

}  // namespace keel
