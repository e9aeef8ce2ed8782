// Qwen3, with a mixture of experts in place of some or all of its MLPs.
module;

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "Formats/Limits.h"

module Keel.Models;

import :LlamaLayers;
import :LlamaStyle;
import :RotarySettings;

namespace keel {
namespace {

std::vector<bool> readLayersWithExperts(const JsonValue& config, int layers) {
    const int period = readCount(config["decoder_sparse_step"], 1);
    std::vector<bool> hasExperts(layers);
    for (int layer = period - 1; layer < layers; layer += period) hasExperts[layer] = true;
    if (!config["mlp_only_layers"].isTruthy()) return hasExperts;
    for (const JsonValue& dense : config["mlp_only_layers"].elements()) {
        if (const std::int64_t layer = dense.integer(0, formats::maxCount); layer < layers) hasExperts[layer] = false;
    }
    return hasExperts;
}

SparseMlps readQwenExperts(const JsonValue& config, int layers, Activation activation) {
    return {.layers = readLayersWithExperts(config, layers),
            .router = Router{.experts = 128, .chosen = 8}.overriddenBy(
                config["num_local_experts"].orElse(config["num_experts"]), config["num_experts_per_tok"]),
            .routerName = ".gate",
            .experts = {.width = config["moe_intermediate_size"].integer(1, formats::maxWidth, 768),
                        .activation = activation,
                        .normalizesChosen = config.optional("norm_topk_prob").boolean(false)}};
}

ModelSpec readQwen3Moe(const JsonValue& config) {
    constexpr LlamaSizes defaults{.vocabulary = 151936,
                                  .width = 2048,
                                  .mlpWidth = 6144,
                                  .contextLimit = 32768,
                                  .layers = 24,
                                  .heads = 32,
                                  .kvHeads = 4};
    const LlamaSizes sizes = defaults.overriddenBy(config);
    const auto window = config.optional("use_sliding_window").boolean(false) ? readWindowSize(config) : std::nullopt;
    const Rotary rotary = sizes.rotaryReader().read(config, findRope(config));
    const Activation activation = readActivation(config["hidden_act"], "silu");
    const bool attentionBias = config.optional("attention_bias").boolean(false);
    const LlamaLayers model{.sizes = sizes,
                            .attention = withHeadNorms(readUniformAttention(config, sizes, window, rotary), sizes),
                            .activation = activation,
                            .qkvBias = attentionBias,
                            .outputBias = attentionBias,
                            .sparse = readQwenExperts(config, sizes.layers, activation)};
    return withLlamaHead(withQwenContext(sizes, model.attention), model.attention, {.hidden = model});
}

}  // namespace

ModelFamily qwen3MoeFamily() {
    return {.modelTypes = {"qwen3_moe"}, .classPrefixes = {"Qwen3Moe"}, .read = readQwen3Moe};
}

}  // namespace keel
