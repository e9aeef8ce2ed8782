// Qwen3, with a mixture of experts in place of some or all of its MLPs.
module;

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "Common/Format.h"
#include "Formats/Limits.h"

module Keel.Models;

import :LlamaLayers;
import :LlamaStyle;
import :RotarySettings;

namespace keel {
namespace {

struct Qwen3Moe {
    Value operator()(const DecoderInputs& in) const {
        Value x = embedding(in.tokens, "embed_tokens", {sizes.vocabulary, sizes.width, in.type});
        for (int layer = 0; layer < sizes.layers; ++layer) {
            const std::string block = formatted("layers.{}.", layer);
            x = selfAttention(x, block + "self_attn", in,
                              {.attention = attention[layer],
                               .norm = sizes.norm(block + "input_layernorm"),
                               .qkvBias = attentionBias,
                               .outputBias = attentionBias,
                               .residual = x,
                               .isLast = layer + 1 == sizes.layers});
            const Norm norm = sizes.norm(block + "post_attention_layernorm");
            x = hasExperts[layer]
                    ? sparseMlp(x, block + "mlp", norm)
                    : gatedMlp(x, block + "mlp",
                               {.width = sizes.mlpWidth, .activation = activation, .norm = norm, .residual = x});
        }
        return x;
    }

    Value sparseMlp(const Value& x, const std::string& name, const Norm& norm) const {
        const NormedRows input{x, norm};
        return mixtureOfExperts(input.rows, router.scores(input.rows, name + ".gate", input.norm), name + ".experts",
                                {.chosen = router.chosen,
                                 .width = expertWidth,
                                 .activation = activation,
                                 .normalizesChosen = normalizesChosen,
                                 .norm = input.norm,
                                 .residual = x});
    }

    LlamaSizes sizes;
    LayerAttention attention;
    Activation activation;
    bool attentionBias;
    std::vector<bool> hasExperts;
    Router router;
    std::int64_t expertWidth;
    bool normalizesChosen;
};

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
    const Qwen3Moe model{.sizes = sizes,
                         .attention = withHeadNorms(readUniformAttention(config, sizes, window, rotary), sizes),
                         .activation = readActivation(config["hidden_act"], "silu"),
                         .attentionBias = config.optional("attention_bias").boolean(false),
                         .hasExperts = readLayersWithExperts(config, sizes.layers),
                         .router = Router{.experts = 128, .chosen = 8}.overriddenBy(
                             config["num_local_experts"].orElse(config["num_experts"]), config["num_experts_per_tok"]),
                         .expertWidth = config["moe_intermediate_size"].integer(1, formats::maxWidth, 768),
                         .normalizesChosen = config.optional("norm_topk_prob").boolean(false)};
    return withLlamaHead(withQwenContext(sizes, model.attention), model.attention, {.hidden = model});
}

}  // namespace

ModelFamily qwen3MoeFamily() {
    return {.modelTypes = {"qwen3_moe"}, .classPrefixes = {"Qwen3Moe"}, .read = readQwen3Moe};
}

}  // namespace keel
