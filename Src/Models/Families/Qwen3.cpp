// Qwen3 normalizes each query head and each key head.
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

ModelSpec readQwen3(const JsonValue& config) {
    constexpr LlamaSizes defaults{.vocabulary = 151936,
                                  .width = 4096,
                                  .mlpWidth = 22016,
                                  .contextLimit = 32768,
                                  .layers = 32,
                                  .heads = 32,
                                  .kvHeads = 32,
                                  .headSize = 128};
    const LlamaSizes sizes = defaults.overriddenBy(config);
    const bool attentionBias = config.optional("attention_bias").boolean(false);
    const LlamaLayers model{.sizes = sizes,
                            .attention = withHeadNorms(readQwenAttention(config, sizes), sizes),
                            .activation = readActivation(config["hidden_act"], "silu"),
                            .qkvBias = attentionBias,
                            .outputBias = attentionBias};
    return withLlamaHead(withQwenContext(sizes, model.attention), model.attention, {.hidden = model});
}

}  // namespace

ModelFamily qwen3Family() {
    return {.modelTypes = {"qwen3"}, .classPrefixes = {"Qwen3"}, .read = readQwen3};
}

}  // namespace keel
