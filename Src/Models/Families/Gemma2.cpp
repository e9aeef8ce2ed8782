// Gemma 2 puts a soft cap on its attention's scores, and another on its logits. Every other layer slides.
module;

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

module Keel.Models;

import :LlamaLayers;
import :LlamaStyle;

namespace keel {
namespace {

ModelSpec readGemma2(const JsonValue& config) {
    if (config["use_bidirectional_attention"].isTruthy()) config["use_bidirectional_attention"].unsupported();
    constexpr LlamaSizes defaults{.vocabulary = 256000,
                                  .width = 2304,
                                  .mlpWidth = 9216,
                                  .contextLimit = 8192,
                                  .layers = 26,
                                  .heads = 8,
                                  .kvHeads = 4,
                                  .headSize = 256,
                                  .gainOffset = 1,
                                  .tiedEmbeddings = true};
    const LlamaSizes sizes = defaults.overriddenBy(config);
    LayerAttention attention =
        readAttention(config, sizes, readWindowSize(config), [](int layer) { return layer % 2 == 0; });
    for (AttentionOptions& layer : attention) layer.softCap = readSoftCap(config, "attn_logit_softcapping", 50.0F);
    return withLlamaHead(sizes, attention,
                         {.stopIds = {1},
                          .hidden = readGemmaLayers(config, sizes, attention),
                          .head = {.softCap = readSoftCap(config, "final_logit_softcapping", 30.0F)}});
}

}  // namespace

ModelFamily gemma2Family() {
    return {.modelTypes = {"gemma2"}, .classPrefixes = {"Gemma2"}, .read = readGemma2};
}

}  // namespace keel
