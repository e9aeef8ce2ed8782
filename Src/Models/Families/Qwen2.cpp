// Qwen2 has biases on its queries, keys and values.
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

ModelSpec readQwen2(const JsonValue& config) {
    constexpr LlamaSizes defaults{.vocabulary = 151936,
                                  .width = 4096,
                                  .mlpWidth = 22016,
                                  .contextLimit = 32768,
                                  .layers = 32,
                                  .heads = 32,
                                  .kvHeads = 32};
    const LlamaSizes sizes = defaults.overriddenBy(config);
    const LlamaLayers model{.sizes = sizes,
                            .attention = readQwenAttention(config, sizes),
                            .activation = readActivation(config["hidden_act"], "silu"),
                            .qkvBias = true};
    return withLlamaHead(withQwenContext(sizes, model.attention), model.attention, {.hidden = model});
}

}  // namespace

ModelFamily qwen2Family() {
    return {.modelTypes = {"qwen2"}, .classPrefixes = {"Qwen2"}, .read = readQwen2};
}

}  // namespace keel
