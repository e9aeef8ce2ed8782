// SmolLM3 is Llama, with some layers that have no rotary embedding.
module;

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "Common/Format.h"

module Keel.Models;

import :LlamaLayers;
import :LlamaStyle;

namespace keel {
namespace {

/// Despite its name, no_rope_layers has a one for each layer that rotates.
std::vector<bool> readRotatingLayers(const JsonValue& config, int layers) {
    std::vector<bool> rotates;
    if (const JsonValue flags = config.optional("no_rope_layers"); flags.exists()) {
        for (const JsonValue& flag : flags.elements()) rotates.push_back(flag.integer(0, 1) == 1);
        if (std::ssize(rotates) < layers) flags.expected(formatted("one for each of {} layers", layers));
    } else {
        const int period = readCount(config["no_rope_layer_interval"], 4);
        for (int layer = 0; layer < layers; ++layer) rotates.push_back((layer + 1) % period != 0);
    }
    return rotates;
}

ModelSpec readSmolLm3(const JsonValue& config) {
    constexpr LlamaSizes defaults{.vocabulary = 128256,
                                  .width = 2048,
                                  .mlpWidth = 11008,
                                  .contextLimit = 32768,
                                  .layers = 36,
                                  .heads = 16,
                                  .kvHeads = 4,
                                  .theta = 2e6,
                                  .tiedEmbeddings = true};
    const LlamaSizes sizes = defaults.overriddenBy(config);
    const std::vector<bool> rotates = readRotatingLayers(config, sizes.layers);
    const bool usesWindow = config.optional("use_sliding_window").boolean(false);
    const bool attentionBias = config.optional("attention_bias").boolean(false);
    LlamaLayers model{
        .sizes = sizes,
        .attention = readAttention(config, sizes, usesWindow ? readWindowSize(config, std::nullopt) : std::nullopt,
                                   [&](int layer) { return !rotates[layer]; }),
        .activation = readActivation(config["hidden_act"], "silu"),
        .qkvBias = attentionBias,
        .outputBias = attentionBias,
        .mlpBias = config.optional("mlp_bias").boolean(false)};
    for (int layer = 0; layer < sizes.layers; ++layer) {
        if (!rotates[layer]) model.attention[layer].rotary.reset();
    }
    return withLlamaHead(sizes, model.attention, {.stopIds = {128001}, .hidden = model});
}

}  // namespace

ModelFamily smolLm3Family() {
    return {.modelTypes = {"smollm3"}, .classPrefixes = {"SmolLM3"}, .read = readSmolLm3};
}

}  // namespace keel
