// gpt-oss has experts with a clamped gate in every layer, and a sink in each head's softmax. Every other layer slides.
module;

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "Common/Format.h"
#include "Formats/Support/JsonFile.h"

module Keel.Models;

import :LlamaLayers;
import :LlamaStyle;
import :RotarySettings;

namespace keel {
namespace {

LayerAttention readGptOssAttention(const JsonValue& config, const LlamaSizes& sizes) {
    constexpr std::string_view usual =
        R"({"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096})";
    const auto rotaryOf = [&](std::string_view type) {
        return sizes.rotaryReader().read(config,
                                         findRope(config, type).orElse(formats::parseJson(usual, "the defaults")));
    };
    LayerAttention attention =
        readAttention(config, sizes, readWindowSize(config, 128), [](int layer) { return layer % 2 == 0; }, rotaryOf);
    for (int layer = 0; layer < sizes.layers; ++layer)
        attention[layer].sinks = formatted("layers.{}.self_attn.sinks", layer);
    return attention;
}

SparseMlps readGptOssExperts(const JsonValue& config, const LlamaSizes& sizes) {
    const ClampedGate gate{.limit = static_cast<float>(config["swiglu_limit"].number(1e-6, 1e15, 7)),
                           .slope = static_cast<float>(config["swiglu_alpha"].number(1e-6, 1e6, 1.702))};
    return {.layers = std::vector<bool>(sizes.layers, true),
            .router = Router{.experts = 128, .chosen = 4, .bias = true}.overriddenBy(
                config["num_local_experts"].orElse(config["num_experts"]), config["num_experts_per_tok"]),
            .routerName = ".router",
            .experts = {.width = sizes.mlpWidth, .clampedGate = gate, .bias = true}};
}

ModelSpec readGptOss(const JsonValue& config) {
    if (readActivation(config["hidden_act"], "silu") != Activation::Silu) config["hidden_act"].unsupported();
    constexpr LlamaSizes defaults{.vocabulary = 201088,
                                  .width = 2880,
                                  .mlpWidth = 2880,
                                  .contextLimit = 131072,
                                  .layers = 36,
                                  .heads = 64,
                                  .kvHeads = 8,
                                  .headSize = 64,
                                  .normEpsilon = 1e-5F,
                                  .theta = 150000};
    const LlamaSizes sizes = defaults.overriddenBy(config);
    const bool attentionBias = config.optional("attention_bias").boolean(true);
    const LlamaLayers model{.sizes = sizes,
                            .attention = readGptOssAttention(config, sizes),
                            .qkvBias = attentionBias,
                            .outputBias = attentionBias,
                            .sparse = readGptOssExperts(config, sizes)};
    return withLlamaHead(sizes, model.attention, {.names = {.interleavesExperts = true}, .hidden = model});
}

}  // namespace

ModelFamily gptOssFamily() {
    return {.modelTypes = {"gpt_oss"}, .classPrefixes = {"GptOss"}, .read = readGptOss};
}

}  // namespace keel
