// Phi-3 and Phi-4 store their projections already joined. They may rotate only the start of each head, and reach long
// texts with LongRoPE.
module;

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "Common/Format.h"

module Keel.Models;

import :LlamaLayers;
import :LlamaStyle;
import :RotarySettings;

namespace keel {
namespace {

struct Phi3 {
    Value operator()(const DecoderInputs& in) const {
        const std::int64_t qkvWidth = std::int64_t{sizes.heads + 2 * sizes.kvHeads} * sizes.headSize;
        Value x = embedTokens(in, sizes);
        for (int layer = 0; layer < sizes.layers; ++layer) {
            const std::string block = formatted("layers.{}.", layer);
            const AttentionOptions own = splitHeads(x.graph(), block + "self_attn.o_proj.weight", attention[layer]);
            const Value qkv = linear(x, block + "self_attn.qkv_proj",
                                     {.features = qkvWidth,
                                      .bias = false,
                                      .norm = sizes.norm(block + "input_layernorm"),
                                      .outputShares = {own.queryShare(), own.keyShare(), own.keyShare()}});
            Value attended = in.attention(qkv, block + "self_attn", own);
            if (layer + 1 == sizes.layers) {
                attended = in.wanted(attended);
                x = in.wanted(x);
            }
            x = linear(attended, block + "self_attn.o_proj",
                       {.features = sizes.width, .bias = false, .residual = x, .inputShare = own.queryShare()});

            const Share share = shareOfFeatures(x.graph(), block + "mlp.down_proj.weight", sizes.mlpWidth);
            const Value hidden = gatedLinear(x, block + "mlp.gate_up_proj",
                                             {.features = sizes.mlpWidth,
                                              .bias = false,
                                              .activation = activation,
                                              .norm = sizes.norm(block + "post_attention_layernorm"),
                                              .outputShares = {share}});
            x = linear(hidden, block + "mlp.down_proj",
                       {.features = sizes.width, .bias = false, .residual = x, .inputShare = share});
        }
        return x;
    }

    LlamaSizes sizes;
    LayerAttention attention;
    Activation activation;
};

ModelSpec readPhi3(const JsonValue& config) {
    for (const char* const key : {"attention_bias", "mlp_bias", "lm_head_bias"}) {
        if (config[key].isTruthy()) config[key].unsupported();
    }
    constexpr LlamaSizes defaults{.vocabulary = 32064,
                                  .width = 3072,
                                  .mlpWidth = 8192,
                                  .contextLimit = 4096,
                                  .layers = 32,
                                  .heads = 32,
                                  .normEpsilon = 1e-5F};
    const LlamaSizes sizes = defaults.overriddenBy(config);
    RotaryReader reader = sizes.rotaryReader();
    reader.share = 1;
    reader.isPhi3 = true;
    const Phi3 model{.sizes = sizes,
                     .attention = readUniformAttention(config, sizes, readWindowSize(config, std::nullopt),
                                                       reader.read(config, findRope(config))),
                     .activation = readActivation(config["hidden_act"], "silu")};
    return withLlamaHead(sizes, model.attention, {.stopIds = {32000}, .hidden = model});
}

}  // namespace

ModelFamily phi3Family() {
    return {.modelTypes = {"phi3"}, .classPrefixes = {"Phi3"}, .read = readPhi3};
}

}  // namespace keel
