// The decoder of Gemma 4. Its full layers have larger heads than its sliding ones. The small models give each layer an
// embedding of its own, and their last layers attend over the caches of earlier ones. The large models use their keys
// as values, and may have experts beside each MLP.
module;

#include <charconv>
#include <cmath>
#include <cstdint>
#include <functional>
#include <map>
#include <numbers>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "Common/Format.h"
#include "Formats/Limits.h"
#include "Formats/Support/JsonFile.h"

module Keel.Models;

import Keel.Ranks;
import :LlamaLayers;
import :LlamaStyle;
import :RotarySettings;

namespace keel {
namespace {

using formats::maxWidth;

struct LayerEmbeddings {
    std::int64_t vocabulary;
    std::int64_t width;  ///< Of each layer's.
};

struct Mixture {
    Router router;
    std::int64_t width;
};

struct Gemma4 {
    /// The qkv of each layer so far that has a cache of its own, by the name of its attention.
    using Projected = std::map<std::string, Value>;

    Value operator()(const DecoderInputs& in) const {
        Value x = embedTokens(in, sizes, static_cast<float>(std::sqrt(sizes.width)));
        auto layerInputs = layerEmbeddings ? std::optional{embedLayers(x, *layerEmbeddings, in)} : std::nullopt;
        Projected projected;
        for (int layer = 0; layer < sizes.layers; ++layer) {
            const std::string block = formatted("layers.{}.", layer);
            const AttentionOptions options = splitHeads(x.graph(), block + "self_attn.o_proj.weight", attention[layer]);
            Value attended = in.attention(project(x, block, options, in, projected), block + "self_attn", options);
            // No later layer fills a cache, so most of a prompt's rows end here.
            if (!options.cacheOf && (layer + 1 == sizes.layers || attention[layer + 1].cacheOf)) {
                attended = in.wanted(attended);
                x = in.wanted(x);
                if (layerInputs) layerInputs = in.wanted(*layerInputs);
            }
            const Value mixed =
                linear(attended, block + "self_attn.o_proj",
                       {.features = sizes.width, .bias = attentionBias, .inputShare = options.queryShare()});
            x = addNormedBranch(mixed, sizes.norm(block + "post_attention_layernorm"), x);

            const GatedMlpOptions mlp{.width = sizes.mlpWidth * (doublesSharingMlps && options.cacheOf ? 2 : 1),
                                      .activation = activation,
                                      .norm = sizes.norm(block + "pre_feedforward_layernorm")};
            const Value fed = mixture ? mlpAndExperts(x, block, mlp, *mixture) : gatedMlp(x, block + "mlp", mlp);
            x = addNormedBranch(fed, sizes.norm(block + "post_feedforward_layernorm"), x);

            if (layerInputs) {
                const std::int64_t width = layerInputs->shape().width() / sizes.layers;
                x = addLayerInput(x, block, slice(*layerInputs, 1, layer * width, width, block + "input"));
            }
            const Value scalar = x.graph().weight(block + "layer_scalar", in.type, {1},
                                                  {.mean = 1, .deviation = 0, .isStatistic = true});
            x = binary(x, Binary::Multiply, scalar, block + "scaled");
        }
        return x;
    }

    /// The queries, keys and values of a layer.
    Value project(const Value& x, const std::string& block, const AttentionOptions& options, const DecoderInputs& in,
                  Projected& earlier) const {
        const std::string name = block + "self_attn";
        const Share queries = options.queryShare();
        const Share keys = options.keyShare();
        const bool hasValues = options.window || !keysAreValues;
        std::vector<Projection> own{{name + ".q_proj", queries.whole, {}, {queries}}};
        if (!options.cacheOf) own.push_back({name + ".k_proj", keys.whole, {}, {keys}});
        if (!options.cacheOf && hasValues) own.push_back({name + ".v_proj", keys.whole, {}, {keys}});
        Value qkv = joinedLinear(x, name + ".qkv_proj", own,
                                 {.bias = attentionBias, .norm = sizes.norm(block + "input_layernorm")});

        if (options.cacheOf) {
            const Value shared =
                slice(in.wanted(earlier.at(*options.cacheOf)), 1, queries.count, 2 * keys.count, name + ".kv");
            return concatenate({qkv, shared}, 1, name + ".qkv");
        }
        if (!hasValues)
            qkv = concatenate({qkv, slice(qkv, 1, queries.count, keys.count, name + ".v")}, 1, name + ".qkv");
        earlier.emplace(name, qkv);
        return qkv;
    }

    Value mlpAndExperts(const Value& x, const std::string& block, GatedMlpOptions mlp, const Mixture& experts) const {
        const Share share = shareOfFeatures(x.graph(), block + "experts.down_proj", experts.width);
        mlp.leavesSum = share.isSplit() && x.graph().policyFor(block + "mlp.down_proj.weight").splits;
        Value dense = gatedMlp(x, block + "mlp", mlp);
        const Value scores = experts.router.scores(x, block + "router.proj", sizes.norm(block + "router.norm"));
        Value sparse = mixtureOfExperts(
            x, binary(scores, Binary::Multiply, 1 / std::sqrt(sizes.width), block + "router.scaled"), block + "experts",
            {.chosen = experts.router.chosen,
             .width = experts.width,
             .activation = activation,
             .shareScales = block + "router.per_expert_scale",
             .norm = sizes.norm(block + "pre_feedforward_layernorm_2"),
             .widthShare = share,
             .leavesSum = mlp.leavesSum});
        if (mlp.leavesSum) {
            // Each has a norm of its own, so they stay apart in their one all-reduce.
            const Value both = allReduce(concatenate({dense, sparse}, 0, block + "terms"), block + "mlp.allReduce");
            dense = slice(both, 0, 0, x.shape().rows(), block + "dense");
            sparse = slice(both, 0, x.shape().rows(), x.shape().rows(), block + "sparse");
        }
        return normalizeAndAdd(sparse, sizes.norm(block + "post_feedforward_layernorm_2"),
                               normalize(dense, sizes.norm(block + "post_feedforward_layernorm_1")));
    }

    /// Every layer's input, side by side. Each is a table's entry plus a projection of the token's embedding.
    Value embedLayers(const Value& x, const LayerEmbeddings& table, const DecoderInputs& in) const {
        const std::int64_t width = sizes.layers * table.width;
        const Value entries = embedding(in.tokens, "embed_tokens_per_layer",
                                        {.entries = table.vocabulary,
                                         .width = width,
                                         .type = in.type,
                                         .scale = static_cast<float>(std::sqrt(table.width)),
                                         .splitsVocabulary = true});
        const Value projections = linear(x, "per_layer_model_projection", {.features = width, .bias = false});
        // The model divides those by the root of its width, which a norm feels only through its epsilon.
        Norm norm = sizes.norm("per_layer_projection_norm");
        norm.epsilon *= static_cast<float>(sizes.width);
        const TensorShape byLayer{x.shape().rows() * sizes.layers, table.width};
        const Value sums = normalizeAndAdd(reshape(projections, byLayer), norm, reshape(entries, byLayer));
        return reshape(sums, entries.shape()) * (1 / std::numbers::sqrt2);
    }

    Value addLayerInput(const Value& x, const std::string& block, const Value& input) const {
        const Value gates = linear(x, block + "per_layer_input_gate",
                                   {.features = input.shape().width(), .bias = false, .activation = activation});
        const Value widened = linear(binary(gates, Binary::Multiply, input, block + "gated_input"),
                                     block + "per_layer_projection", {.features = sizes.width, .bias = false});
        return addNormedBranch(widened, sizes.norm(block + "post_per_layer_input_norm"), x);
    }

    LlamaSizes sizes;
    LayerAttention attention;
    Activation activation;
    bool attentionBias;
    bool keysAreValues;       ///< In the full layers.
    bool doublesSharingMlps;  ///< The width of those in layers that share a cache.
    std::optional<LayerEmbeddings> layerEmbeddings;
    std::optional<Mixture> mixture;
};

/// Published files give the full layers' heads with two keys. transformers now writes those of each layer apart.
std::vector<LlamaSizes> readHeads(const JsonValue& config, const LlamaSizes& sizes, const std::vector<bool>& slides) {
    std::vector<LlamaSizes> layers(sizes.layers, sizes);
    if (!config["per_layer_config"].exists()) {
        LlamaSizes full = sizes;
        full.headSize = 512;
        const bool hasOwnCount = config.optional("attention_k_eq_v").boolean(false);
        full = full.withHeadsOf(config.optional(hasOwnCount ? "num_global_key_value_heads" : "num_key_value_heads"),
                                config["global_head_dim"]);
        for (int layer = 0; layer < sizes.layers; ++layer) layers[layer] = slides[layer] ? sizes : full;
    } else if (config["per_layer_config"].isTruthy()) {
        for (const auto& [number, own] : config["per_layer_config"].members()) {
            std::size_t layer = 0;
            const auto [end, error] = std::from_chars(number.data(), number.data() + number.size(), layer);
            if (error != std::errc{} || end != number.data() + number.size() || layer >= layers.size())
                own.fail(formatted("is not one of the {} layers", sizes.layers));
            for (const auto& [key, value] : own.members()) {
                if (key != "num_key_value_heads" && key != "head_dim") value.unsupported();
            }
            layers[layer] = sizes.withHeadsOf(own["num_key_value_heads"], own["head_dim"]);
        }
    }
    return layers;
}

/// Each of the last layers attends as the last layer of its type that has a cache of its own does, and over that cache.
void shareCaches(const JsonValue& count, LayerAttention& attention) {
    const std::int64_t owners = std::ssize(attention) - count.integer(0, std::ssize(attention) - 1, 0);
    for (std::int64_t layer = owners; layer < std::ssize(attention); ++layer) {
        AttentionOptions& own = attention[layer];
        std::int64_t owner = owners - 1;
        while (owner >= 0 && attention[owner].window != own.window) --owner;
        if (owner < 0 || attention[owner].headSize != own.headSize || attention[owner].kvHeads != own.kvHeads)
            count.fail(formatted("leaves layer {} no earlier layer of its kind to share a cache with", layer));
        own.keyNorm = attention[owner].keyNorm;
        own.cacheOf = formatted("layers.{}.self_attn", owner);
    }
}

LayerAttention readGemmaAttention(const JsonValue& config, const LlamaSizes& sizes, std::int64_t usualWindow) {
    const JsonValue usual = formats::parseJson(R"({"sliding_attention": {"rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}})",
                                               "the defaults");
    std::vector<bool> slides =
        readLayerTypes(config, sizes.layers, "sliding_attention", [](int layer) { return (layer + 1) % 6 != 0; });
    slides.back() = false;  // transformers makes it so, whatever the file says.
    const std::int64_t window = config["sliding_window"].integer(1, formats::maxContext, usualWindow);

    LayerAttention attention;
    for (const LlamaSizes& own : readHeads(config, sizes, slides)) {
        const bool isSliding = slides[attention.size()];
        const std::string_view type = isSliding ? "sliding_attention" : "full_attention";
        const Rotary rotary = own.rotaryReader().read(config, findRope(config, type).orElse(usual[type]));
        AttentionOptions& options = attention.emplace_back(own.attention(rotary));
        options.scale = 1;
        options.valueNormEpsilon = sizes.normEpsilon;
        if (isSliding) options.window = window;
    }
    attention = withHeadNorms(attention, sizes);
    shareCaches(config.optional("num_kv_shared_layers"), attention);
    return attention;
}

std::optional<LayerEmbeddings> readLayerEmbeddings(const JsonValue& config, const LlamaSizes& sizes, int usualWidth) {
    const JsonValue key = config["hidden_size_per_layer_input"];
    if (key.exists() && !key.isTruthy()) return std::nullopt;
    const std::int64_t width = key.integer(1, maxWidth / sizes.layers, usualWidth);
    if (width == 0) return std::nullopt;
    const JsonValue entries = config["vocab_size_per_layer_input"];
    const std::int64_t vocabulary = entries.integer(1, formats::maxVocabulary, 262144);
    if (vocabulary < sizes.vocabulary) entries.expected(formatted("at least vocab_size, {}", sizes.vocabulary));
    return LayerEmbeddings{vocabulary, width};
}

std::optional<Mixture> readMixture(const JsonValue& config) {
    if (!config.optional("enable_moe_block").boolean(false)) return std::nullopt;
    for (const char* const key : {"num_experts", "top_k_experts"}) {
        if (!config[key].exists()) config[key].expected("a count, since enable_moe_block is set");
    }
    return Mixture{Router{}.overriddenBy(config["num_experts"], config["top_k_experts"]),
                   config["moe_intermediate_size"].integer(1, maxWidth)};
}

CheckpointNames checkpointNamesOf(const LayerAttention& attention) {
    CheckpointNames names{.spellings = {{"router.scale", "router.norm.weight"}}};
    // Checkpoints keep what a layer has no use for once it shares a cache.
    for (std::size_t layer = 0; layer < attention.size(); ++layer) {
        if (!attention[layer].cacheOf) continue;
        for (const char* const unused :
             {"k_proj.weight", "k_proj.bias", "v_proj.weight", "v_proj.bias", "k_norm.weight"})
            names.ignored.push_back(formatted("layers.{}.self_attn.{}", layer, unused));
    }
    return names;
}

/// The unified models have no towers, and the same decoder with other defaults.
ModelSpec readGemma4(const JsonValue& whole, bool isUnified) {
    const JsonValue config = textSettingsOf(whole);
    const JsonValue bothWays = config.optional("use_bidirectional_attention");
    if (bothWays.text("vision") != "vision") bothWays.unsupported();
    const LlamaSizes defaults{.vocabulary = 262144,
                              .width = 2304,
                              .mlpWidth = 9216,
                              .contextLimit = isUnified ? 262144 : 131072,
                              .layers = 30,
                              .heads = 8,
                              .kvHeads = 4,
                              .headSize = 256,
                              .tiedEmbeddings = true};
    const LlamaSizes sizes = defaults.overriddenBy(config);
    const Gemma4 model{.sizes = sizes,
                       .attention = readGemmaAttention(config, sizes, isUnified ? 1024 : 512),
                       .activation = readActivation(config["hidden_activation"], "gelu_pytorch_tanh"),
                       .attentionBias = config.optional("attention_bias").boolean(false),
                       .keysAreValues = config.optional("attention_k_eq_v").boolean(false),
                       .doublesSharingMlps = config.optional("use_double_wide_mlp").boolean(false),
                       .layerEmbeddings = readLayerEmbeddings(config, sizes, isUnified ? 0 : 256),
                       .mixture = readMixture(config)};
    return asTextPartOf(whole, withLlamaHead(sizes, model.attention,
                                             {.names = checkpointNamesOf(model.attention),
                                              .stopIds = {1},
                                              .hidden = model,
                                              .head = {.softCap = readSoftCap(config, "final_logit_softcapping")}}));
}

}  // namespace

ModelFamily gemma4Family() {
    return {.modelTypes = {"gemma4_text", "gemma4"},
            .classPrefixes = {"Gemma4Text", "Gemma4"},
            .read = [](const JsonValue& config) { return readGemma4(config, false); }};
}

ModelFamily gemma4UnifiedFamily() {
    return {.modelTypes = {"gemma4_unified_text", "gemma4_unified"},
            .classPrefixes = {"Gemma4UnifiedText", "Gemma4Unified"},
            .read = [](const JsonValue& config) { return readGemma4(config, true); }};
}

}  // namespace keel
