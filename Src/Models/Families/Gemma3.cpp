// The decoder of Gemma 3 has norms on its heads, where Gemma 2 has a soft cap. EmbeddingGemma is the same, with
// attention that looks both ways.
module;

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

module Keel.Models;

import :DecoderAsEncoder;
import :LlamaLayers;
import :LlamaStyle;
import :RotarySettings;

namespace keel {
namespace {

/// Each type of layer has its own rotary embedding, and rope_theta and rope_scaling are the full layers' alone.
LayerAttention readGemmaAttention(const JsonValue& config, const LlamaSizes& sizes) {
    const JsonValue ropes = config.optional("rope_parameters");
    if (const JsonValue stray = ropes["rope_type"].orElse(ropes["rope_theta"]); stray.exists()) {
        stray.fail("belongs under full_attention or sliding_attention");
    }
    const auto rotaryOf = [&](std::string_view type) {
        const bool isFull = type == "full_attention";
        const JsonValue rope = ropes.optional(type);
        RotaryReader reader = sizes.rotaryReader();
        reader.theta = isFull ? readTheta(rope.optional("rope_theta"), sizes.theta)
                              : readTheta(config.optional("rope_local_base_freq"), 1e4);
        return reader.read(config, isFull && config["rope_scaling"].isTruthy() ? config["rope_scaling"] : rope);
    };
    const int period = readCount(config.optional("sliding_window_pattern"), 6);
    const auto slides = [&](int layer) { return (layer + 1) % period != 0; };
    return withHeadNorms(readAttention(config, sizes, readWindowSize(config), slides, rotaryOf), sizes);
}

ModelSpec readGemma3(const JsonValue& whole) {
    const JsonValue config = textSettingsOf(whole);
    // transformers caps only the logits, and only those of a model with no vision tower.
    if (config["attn_logit_softcapping"].isTruthy()) config["attn_logit_softcapping"].unsupported();
    const std::optional<float> softCap = readSoftCap(config, "final_logit_softcapping");
    if (softCap && whole["model_type"].text() == "gemma3") config["final_logit_softcapping"].unsupported();

    constexpr LlamaSizes defaults{.vocabulary = 262208,
                                  .width = 2304,
                                  .mlpWidth = 9216,
                                  .contextLimit = 131072,
                                  .layers = 26,
                                  .heads = 8,
                                  .kvHeads = 4,
                                  .headSize = 256,
                                  .gainOffset = 1,
                                  .theta = 1e6,
                                  .tiedEmbeddings = true};
    const LlamaSizes sizes = defaults.overriddenBy(config);
    const GemmaLayers model = readGemmaLayers(config, sizes, readGemmaAttention(config, sizes));
    ModelSpec spec = asTextPartOf(
        whole, withLlamaHead(sizes, model.attention, {.stopIds = {1}, .hidden = model, .head = {.softCap = softCap}}));
    if (config.optional("use_bidirectional_attention").boolean(false)) {
        spec.textEncoder = encoderOf(spec.decoder.value(), whole, attendBothWays);
        spec.decoder.reset();
    }
    return spec;
}

}  // namespace

ModelFamily gemma3Family() {
    return {.modelTypes = {"gemma3_text", "gemma3"}, .classPrefixes = {"Gemma3Text", "Gemma3"}, .read = readGemma3};
}

}  // namespace keel
