// Mistral 3 has a vision tower beside its decoder, which is Mistral's or Ministral 3's. The latter enlarges its queries
// as a text grows.
module;

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Formats/Limits.h"
#include "Formats/Support/JsonFile.h"

module Keel.Models;

import :LlamaLayers;
import :LlamaStyle;
import :RotarySettings;

namespace keel {

ModelFamily mistralFamily();

namespace {

Rotary readGrowingRotary(const JsonValue& config, const LlamaSizes& sizes) {
    constexpr std::string_view usual = R"({"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1,
        "mscale_all_dim": 1, "original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1})";
    const JsonValue rope = findRope(config).orElse(formats::parseJson(usual, "the defaults"));
    Rotary rotary = sizes.rotaryReader().read(config, rope);
    rotary.queryGrowth = rope.optional("llama_4_scaling_beta").number(0, 1e6, 0);
    if (rotary.scaling == RotaryScaling::None || rotary.scaling == RotaryScaling::Linear) {
        rotary.originalContext =
            rope["original_max_position_embeddings"].integer(1, formats::maxContext, sizes.contextLimit);
    }
    return rotary;
}

ModelSpec readMinistral3(const JsonValue& config) {
    constexpr LlamaSizes defaults{.vocabulary = 131072,
                                  .width = 4096,
                                  .mlpWidth = 14336,
                                  .contextLimit = 262144,
                                  .layers = 34,
                                  .heads = 32,
                                  .kvHeads = 8,
                                  .headSize = 128,
                                  .normEpsilon = 1e-5F};
    const LlamaSizes sizes = defaults.overriddenBy(config);
    const LlamaLayers model{.sizes = sizes,
                            .attention = readUniformAttention(config, sizes, readWindowSize(config, std::nullopt),
                                                              readGrowingRotary(config, sizes)),
                            .activation = readActivation(config["hidden_act"], "silu")};
    return withLlamaHead(sizes, model.attention, {.stopIds = {2}, .hidden = model});
}

ModelSpec readMistral3(const JsonValue& whole) {
    if (whole["model_type"].text() == "ministral3") return readMinistral3(whole);
    const JsonValue config = textSettingsOf(whole);
    if (!config.isObject()) config.expected("the decoder's settings");
    const std::string_view type = config["model_type"].text("mistral");
    if (type != "mistral" && type != "ministral3") config["model_type"].unsupported("it has mistral, ministral3");
    ModelSpec spec = type == "mistral" ? mistralFamily().read(config) : readMinistral3(config);
    spec.decoder.value().names.tiedTo = "embed_tokens";  // Only the top level can say otherwise.
    return asTextPartOf(whole, std::move(spec));
}

}  // namespace

ModelFamily mistral3Family() {
    return {
        .modelTypes = {"ministral3", "mistral3"}, .classPrefixes = {"Ministral3", "Mistral3"}, .read = readMistral3};
}

}  // namespace keel
