// Mistral has sliding windows, and no biases.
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

struct Mistral {
    Value operator()(const DecoderInputs& in) const {
        Value x = embedding(in.tokens, "embed_tokens", {sizes.vocabulary, sizes.width, in.type});
        for (int layer = 0; layer < sizes.layers; ++layer) {
            x = llamaBlock(x, layer, in, sizes, {attention.layers[layer], activation});
        }
        return x;
    }

    LlamaSizes sizes;
    Activation activation;
    LayerAttention attention;
};

ModelSpec readMistral(const JsonValue& config) {
    constexpr LlamaSizes defaults{.vocabulary = 32000,
                                  .width = 4096,
                                  .mlpWidth = 14336,
                                  .contextLimit = 131072,
                                  .layers = 32,
                                  .heads = 32,
                                  .kvHeads = 8};
    const LlamaSizes sizes = defaults.overriddenBy(config);
    const LayerAttention attention = LayerAttention::read(
        config, sizes.layers, sizes.attention(readRotary(config, sizes.contextLimit)), readWindowSize(config),
        [](int /*layer*/) { return true; },
        [&] { return readRotary(config, sizes.contextLimit, "sliding_attention"); });
    const Mistral model{sizes, readActivation(config["hidden_act"], "silu"), attention};
    return withLlamaHead(sizes, sizes.norm("norm"), {.window = attention.window, .stopIds = {2}, .hidden = model});
}

}  // namespace

ModelFamily mistralFamily() {
    return {.modelTypes = {"mistral", "ministral"}, .classPrefixes = {"Mistral", "Ministral"}, .read = readMistral};
}

}  // namespace keel
