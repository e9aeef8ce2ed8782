// Mistral has sliding windows, and no biases.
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

ModelSpec readMistral(const JsonValue& config) {
    constexpr LlamaSizes defaults{.vocabulary = 32000,
                                  .width = 4096,
                                  .mlpWidth = 14336,
                                  .contextLimit = 131072,
                                  .layers = 32,
                                  .heads = 32,
                                  .kvHeads = 8};
    const LlamaSizes sizes = defaults.overriddenBy(config);
    const LlamaLayers model{
        .sizes = sizes,
        .attention = readAttention(config, sizes, readWindowSize(config), [](int /*layer*/) { return true; }),
        .activation = readActivation(config["hidden_act"], "silu")};
    return withLlamaHead(sizes, model.attention, {.stopIds = {2}, .hidden = model});
}

}  // namespace

ModelFamily mistralFamily() {
    return {.modelTypes = {"mistral", "ministral"}, .classPrefixes = {"Mistral", "Ministral"}, .read = readMistral};
}

}  // namespace keel
