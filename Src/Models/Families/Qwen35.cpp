// The decoder of Qwen3.5. Most layers have Gated DeltaNet in place of attention, and the others gate what they attend
// to. Its MLPs are either all dense, or all mixtures of experts beside one expert that every row goes to.
module;

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "Common/Format.h"
#include "Formats/Limits.h"

module Keel.Models;

import Keel.Ranks;
import :LlamaLayers;
import :LlamaStyle;
import :RotarySettings;

namespace keel {
namespace {

struct Mixture {
    Router router;
    std::int64_t width;
    std::int64_t sharedWidth;
};

/// What a block's attention gives its last layer.
struct Attended {
    Value rows;
    Share share;
};

struct Qwen35 {
    Value operator()(const DecoderInputs& in) const {
        Value x = embedTokens(in, sizes);
        for (int layer = 0; layer < sizes.layers; ++layer) {
            const std::string block = formatted("layers.{}.", layer);
            const Norm first = sizes.norm(block + "input_layernorm");
            Attended attended = isLinear[layer] ? linearAttention(x, block + "linear_attn", first, in)
                                                : gatedAttention(x, block + "self_attn", first, attention[layer], in);
            if (layer + 1 == sizes.layers) {
                attended.rows = in.wanted(attended.rows);
                x = in.wanted(x);
            }
            x = linear(attended.rows, block + (isLinear[layer] ? "linear_attn.out_proj" : "self_attn.o_proj"),
                       {.features = sizes.width,
                        .bias = attentionBias && !isLinear[layer],
                        .residual = x,
                        .inputShare = attended.share});

            const Norm second = sizes.norm(block + "post_attention_layernorm");
            x = mixture ? sparseMlp(x, block + "mlp", second, *mixture)
                        : gatedMlp(x, block + "mlp", {.width = sizes.mlpWidth, .norm = second, .residual = x});
        }
        return x;
    }

    Attended linearAttention(const Value& x, const std::string& name, const Norm& norm, const DecoderInputs& in) const {
        const DeltaNetOptions own = splitHeads(x.graph(), name + ".out_proj.weight", deltaNet);
        const Share keys = own.keyShare();
        const Share values = own.valueShare();
        const NormedRows input{x, norm};
        // An error in a decay compounds from token to token, and these layers are tiny. They go first, so that the
        // recurrence can fetch its state while the large product ends.
        const Value rates =
            joinedLinear(input.rows, name + ".in_proj_ba",
                         {{name + ".in_proj_b", deltaNet.valueHeads}, {name + ".in_proj_a", deltaNet.valueHeads}},
                         {.bias = false,
                          .norm = input.norm,
                          .quantization = Quantization::None,
                          .outputShares = {own.shares.heads}});
        const Value qkvz =
            joinedLinear(input.rows, name + ".in_proj_qkvz",
                         {{name + ".in_proj_qkv", 2 * keys.whole + values.whole, {}, {keys, keys, values}},
                          {name + ".in_proj_z", values.whole, {}, {values}}},
                         {.bias = false, .norm = input.norm});
        return {in.deltaNet(qkvz, rates, name, own), values};
    }

    Attended gatedAttention(const Value& x, const std::string& name, const Norm& norm, const AttentionOptions& options,
                            const DecoderInputs& in) const {
        const AttentionOptions own = splitHeads(x.graph(), name + ".o_proj.weight", options);
        const Share queries = own.queryShare();
        const Share keys = own.keyShare();
        const std::int64_t qkvWidth = queries.count + 2 * keys.count;
        // q_proj has each head's query, and then its gate.
        const TensorShape byHead{sizes.heads, 2, sizes.headSize};
        const Value qkvAndGates = joinedLinear(x, name + ".qkv_proj",
                                               {{name + ".q_proj", queries.whole, Slice{byHead, 1, 0}, {queries}},
                                                {name + ".k_proj", keys.whole, {}, {keys}},
                                                {name + ".v_proj", keys.whole, {}, {keys}},
                                                {name + ".q_proj", queries.whole, Slice{byHead, 1, 1}, {queries}}},
                                               {.bias = attentionBias, .norm = norm});
        const Value qkv = slice(qkvAndGates, 1, 0, qkvWidth, name + ".qkv");
        const Value gates = slice(qkvAndGates, 1, qkvWidth, queries.count, name + ".gates");
        return {gated(in.attention(qkv, name, own), gates, name), queries};
    }

    Value sparseMlp(const Value& x, const std::string& name, const Norm& norm, const Mixture& experts) const {
        const NormedRows input{x, norm};
        const std::string shared = name + ".shared_expert";
        const Share ofShared = shareOfFeatures(x.graph(), shared + ".down_proj.weight", experts.sharedWidth);
        const Share ofExperts = shareOfFeatures(x.graph(), name + ".experts.down_proj", experts.width);
        const bool sumsOnce = ofShared.isSplit() && ofExperts.isSplit();

        const Value hidden = gatedLinear(input.rows, shared + ".gate_proj", shared + ".up_proj",
                                         {.features = experts.sharedWidth,
                                          .bias = false,
                                          .activation = Activation::Silu,
                                          .norm = input.norm,
                                          .outputShares = {ofShared}});
        const Value weight =
            linear(input.rows, shared + "_gate",
                   {.features = 1, .bias = false, .norm = input.norm, .quantization = Quantization::None});
        // Its weight is applied ahead of its last layer, which can then add the residual.
        const Value withShared =
            linear(gated(hidden, weight, shared), shared + ".down_proj",
                   {.features = sizes.width,
                    .bias = false,
                    .residual = !sumsOnce || ofShared.rank.isFirst() ? std::optional{x} : std::nullopt,
                    .inputShare = ofShared,
                    .leavesSum = sumsOnce});
        const Value withAll = mixtureOfExperts(
            input.rows, experts.router.scores(input.rows, name + ".gate", input.norm), name + ".experts",
            {.chosen = experts.router.chosen,
             .width = experts.width,
             .norm = input.norm,
             .residual = withShared,
             .widthShare = ofExperts,
             .leavesSum = sumsOnce});
        return sumsOnce ? allReduce(withAll, name + ".allReduce") : withAll;
    }

    static Value gated(const Value& x, const Value& gates, const std::string& name) {
        return binary(x, Binary::Multiply, unary(gates, Unary::Sigmoid, name + ".sigmoid"), name + ".gated");
    }

    LlamaSizes sizes;
    std::vector<bool> isLinear;
    LayerAttention attention;
    bool attentionBias;
    DeltaNetOptions deltaNet;
    std::optional<Mixture> mixture;
};

DeltaNetOptions readDeltaNet(const JsonValue& config, const LlamaSizes& sizes) {
    const DeltaNetOptions options{.keyHeads = readCount(config["linear_num_key_heads"], 16),
                                  .valueHeads = readCount(config["linear_num_value_heads"], 32),
                                  .keySize = readCount(config["linear_key_head_dim"], 128),
                                  .valueSize = readCount(config["linear_value_head_dim"], 128),
                                  .taps = readCount(config["linear_conv_kernel_dim"], 4),
                                  .normEpsilon = sizes.normEpsilon};
    if (options.valueHeads % options.keyHeads != 0)
        config["linear_num_value_heads"].expected(
            formatted("a multiple of linear_num_key_heads, {}", options.keyHeads));
    return options;
}

Mixture readMixture(const JsonValue& config) {
    if (config["mlp_only_layers"].isTruthy()) config["mlp_only_layers"].unsupported();
    if (!config.optional("norm_topk_prob").boolean(true)) config["norm_topk_prob"].unsupported();
    return {Router{.experts = 256, .chosen = 8}.overriddenBy(config["num_experts"], config["num_experts_per_tok"]),
            config["moe_intermediate_size"].integer(1, formats::maxWidth, 512),
            config["shared_expert_intermediate_size"].integer(1, formats::maxWidth, 512)};
}

ModelSpec readQwen35(const JsonValue& whole, bool hasExperts) {
    const JsonValue config = textSettingsOf(whole);
    for (const char* const key : {"hidden_act", "output_gate_type"}) {
        if (readActivation(config.optional(key), "silu") != Activation::Silu) config[key].unsupported();
    }
    if (!config.optional("attn_output_gate").boolean(true)) config["attn_output_gate"].unsupported();
    const LlamaSizes defaults{.vocabulary = 248320,
                              .width = hasExperts ? 2048 : 4096,
                              .mlpWidth = 12288,
                              .contextLimit = 32768,
                              .layers = hasExperts ? 40 : 32,
                              .heads = 16,
                              .kvHeads = hasExperts ? 2 : 4,
                              .headSize = 256,
                              .gainOffset = 1};
    const LlamaSizes sizes = defaults.overriddenBy(config);
    // mrope_section shares the pairs out among an image's three positions. In a text those are all the same.
    RotaryReader reader = sizes.rotaryReader();
    reader.share = 0.25;
    const LayerAttention attention(sizes.layers, sizes.attention(reader.read(config, findRope(config))));
    const int period = readCount(config.optional("full_attention_interval"), 4);
    const Qwen35 model{.sizes = sizes,
                       .isLinear = readLayerTypes(config, sizes.layers, "linear_attention",
                                                  [&](int layer) { return (layer + 1) % period != 0; }),
                       .attention = withHeadNorms(attention, sizes),
                       .attentionBias = config.optional("attention_bias").boolean(false),
                       .deltaNet = readDeltaNet(config, sizes),
                       .mixture = hasExperts ? std::optional{readMixture(config)} : std::nullopt};
    const bool isRecurrent = std::ranges::count(model.isLinear, true) > 0;
    return asTextPartOf(whole, withLlamaHead(withQwenContext(sizes, attention), attention,
                                             {.hidden = model, .isRecurrent = isRecurrent}));
}

}  // namespace

ModelFamily qwen35Family() {
    return {.modelTypes = {"qwen3_5_text", "qwen3_5"},
            .classPrefixes = {"Qwen3_5Text", "Qwen3_5"},
            .read = [](const JsonValue& config) { return readQwen35(config, false); }};
}

ModelFamily qwen35MoeFamily() {
    return {.modelTypes = {"qwen3_5_moe_text", "qwen3_5_moe"},
            .classPrefixes = {"Qwen3_5MoeText", "Qwen3_5Moe"},
            .read = [](const JsonValue& config) { return readQwen35(config, true); }};
}

}  // namespace keel
