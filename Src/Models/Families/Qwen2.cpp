// Qwen2 has biases on its queries, keys and values.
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

struct Qwen2 {
    Value operator()(const DecoderInputs& in) const {
        Value x = embedding(in.tokens, "embed_tokens", {sizes.vocabulary, sizes.width, in.type});
        for (int layer = 0; layer < sizes.layers; ++layer) {
            x = llamaBlock(x, layer, in, sizes,
                           {.attention = attention.layers[layer], .activation = activation, .qkvBias = true});
        }
        return x;
    }

    LlamaSizes sizes;
    Activation activation;
    LayerAttention attention;
};

ModelSpec readQwen2(const JsonValue& config) {
    constexpr LlamaSizes defaults{.vocabulary = 151936,
                                  .width = 4096,
                                  .mlpWidth = 22016,
                                  .contextLimit = 32768,
                                  .layers = 32,
                                  .heads = 32,
                                  .kvHeads = 32};
    LlamaSizes sizes = defaults.overriddenBy(config);
    const Qwen2 model{sizes, readActivation(config["hidden_act"], "silu"), readQwenAttention(config, sizes)};
    sizes.contextLimit = readQwenContextLimit(config, sizes);
    return withLlamaHead(sizes, sizes.norm("norm"), {.window = model.attention.window, .hidden = model});
}

}  // namespace

ModelFamily qwen2Family() {
    return {.modelTypes = {"qwen2"}, .classPrefixes = {"Qwen2"}, .read = readQwen2};
}

}  // namespace keel
