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

struct GptOss {
    Value operator()(const DecoderInputs& in) const {
        Value x = embedding(in.tokens, "embed_tokens", {sizes.vocabulary, sizes.width, in.type});
        for (int layer = 0; layer < sizes.layers; ++layer) {
            const std::string block = formatted("layers.{}.", layer);
            AttentionOptions withSinks = attention[layer];
            withSinks.sinks = block + "self_attn.sinks";
            x = selfAttention(x, block + "self_attn", in,
                              {.attention = withSinks,
                               .norm = sizes.norm(block + "input_layernorm"),
                               .qkvBias = attentionBias,
                               .outputBias = attentionBias,
                               .residual = x,
                               .isLast = layer + 1 == sizes.layers});

            const NormedRows input{x, sizes.norm(block + "post_attention_layernorm")};
            const Value scores = router.scores(input.rows, block + "mlp.router", input.norm);
            x = mixtureOfExperts(input.rows, scores, block + "mlp.experts",
                                 {.chosen = router.chosen,
                                  .width = sizes.mlpWidth,
                                  .clampedGate = gate,
                                  .bias = true,
                                  .norm = input.norm,
                                  .residual = x});
        }
        return x;
    }

    LlamaSizes sizes;
    LayerAttention attention;
    bool attentionBias;
    Router router;
    ClampedGate gate;
};

LayerAttention readGptOssAttention(const JsonValue& config, const LlamaSizes& sizes) {
    constexpr std::string_view usual =
        R"({"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096})";
    const auto rotaryOf = [&](std::string_view type) {
        return sizes.rotaryReader().read(config,
                                         findRope(config, type).orElse(formats::parseJson(usual, "the defaults")));
    };
    return readAttention(
        config, sizes, readWindowSize(config, 128), [](int layer) { return layer % 2 == 0; }, rotaryOf);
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
    const GptOss model{.sizes = sizes,
                       .attention = readGptOssAttention(config, sizes),
                       .attentionBias = config.optional("attention_bias").boolean(true),
                       .router = Router{.experts = 128, .chosen = 4, .bias = true}.overriddenBy(
                           config["num_local_experts"].orElse(config["num_experts"]), config["num_experts_per_tok"]),
                       .gate = {.limit = static_cast<float>(config["swiglu_limit"].number(1e-6, 1e15, 7)),
                                .slope = static_cast<float>(config["swiglu_alpha"].number(1e-6, 1e6, 1.702))}};
    return withLlamaHead(sizes, model.attention, {.names = {.interleavesExperts = true}, .hidden = model});
}

}  // namespace

ModelFamily gptOssFamily() {
    return {.modelTypes = {"gpt_oss"}, .classPrefixes = {"GptOss"}, .read = readGptOss};
}

}  // namespace keel
