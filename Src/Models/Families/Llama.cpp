module;

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

module Keel.Models;

import :LlamaLayers;
import :LlamaStyle;
import :RotarySettings;

namespace keel {
namespace {

ModelSpec readLlama(const JsonValue& config) {
    constexpr LlamaSizes defaults{
        .vocabulary = 32000, .width = 4096, .mlpWidth = 11008, .contextLimit = 2048, .layers = 32, .heads = 32};
    const LlamaSizes sizes = defaults.overriddenBy(config);
    const Rotary rotary = sizes.rotaryReader().read(config, findRope(config));
    const bool attentionBias = config.optional("attention_bias").boolean(false);
    const LlamaLayers model{.sizes = sizes,
                            .attention = LayerAttention(sizes.layers, sizes.attention(rotary)),
                            .activation = readActivation(config["hidden_act"], "silu"),
                            .qkvBias = attentionBias,
                            .outputBias = attentionBias,
                            .mlpBias = config.optional("mlp_bias").boolean(false)};
    requireFullAttention(config, sizes.contextLimit);
    return withLlamaHead(sizes, model.attention, {.stopIds = {2}, .hidden = model});
}

}  // namespace

ModelFamily llamaFamily() {
    return {.modelTypes = {"llama"}, .classPrefixes = {"Llama"}, .read = readLlama};
}

}  // namespace keel
