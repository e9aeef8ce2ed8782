// ModernBERT normalizes ahead of each branch, has rotary positions and a gated MLP, and in most layers attends only to
// the tokens nearby.
module;

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Formats/Limits.h"
#include "Formats/Support/Choices.h"

module Keel.Models;

import :DecoderAsEncoder;
import :LlamaStyle;

namespace keel {
namespace {

using namespace formats;

struct ModernBert {
    Value hidden(const TextInputs& in) const {
        Value x = embedding(in.tokens, "embeddings.tok_embeddings", {vocabulary, width, in.type});
        x = normalize(x, norm("embeddings.norm"));
        for (int layer = 0; layer < std::ssize(attention); ++layer) {
            const std::string block = formatted("layers.{}.", layer);
            LinearOptions projection{.features = 3 * width, .bias = attentionBias};
            if (layer > 0) projection.norm = norm(block + "attn_norm");
            const Value attended =
                attendBothWays(linear(x, block + "attn.Wqkv", projection), block + "attn", in, attention[layer]);
            x = linear(attended, block + "attn.Wo", {.features = width, .bias = attentionBias, .residual = x});

            const Value mixed = gatedLinear(
                x, block + "mlp.Wi",
                {.features = mlpWidth, .bias = mlpBias, .activation = activation, .norm = norm(block + "mlp_norm")});
            x = linear(mixed, block + "mlp.Wo", {.features = width, .bias = mlpBias, .residual = x});
        }
        return normalize(x, norm("final_norm"));
    }

    Value classify(Value x, const TextInputs& in) const {
        if (!labels.areOfTokens) x = pool(x, in.offsets, {.poolings = {headPooling}}, "head.pool");
        x = linear(x, "head.dense", {.features = width, .bias = headBias, .activation = headActivation});
        return linear(x, "classifier",
                      {.features = std::ssize(labels.names), .norm = norm("head.norm"), .fp32Output = true});
    }

    Norm norm(std::string name) const {
        return {.name = std::move(name), .kind = NormKind::Layer, .epsilon = normEpsilon, .bias = normBias};
    }

    std::int64_t vocabulary;
    std::int64_t width;
    std::int64_t mlpWidth;
    LayerAttention attention;
    Activation activation;
    float normEpsilon;
    bool normBias;
    bool attentionBias;
    bool mlpBias;
    ClassLabels labels;
    Pooling headPooling;
    Activation headActivation;
    bool headBias;
};

LayerAttention readLocalAttention(const JsonValue& config, std::int64_t width, std::int64_t contextLimit) {
    const auto rotaryOf = [&](std::string_view layerType) {
        const bool isFull = layerType == "full_attention";
        const JsonValue rope = config.optional("rope_parameters").optional(layerType);
        const JsonValue theta =
            rope.optional("rope_theta").orElse(config[isFull ? "global_rope_theta" : "local_rope_theta"]);
        return readRotary(config, config["rope_scaling"].isTruthy() ? config["rope_scaling"] : rope,
                          readTheta(theta, isFull ? 160000 : 10000), contextLimit);
    };
    const int heads = readCount(config["num_attention_heads"], 12);
    const LlamaSizes sizes{.layers = readCount(config["num_hidden_layers"], 22),
                           .heads = heads,
                           .kvHeads = heads,
                           .headSize = evenHeadSize(width, heads, config["num_attention_heads"])};
    if (sizes.headSize % 2 != 0) config["num_attention_heads"].expected("heads of an even size, for rotary embedding");
    const int period = readCount(config["global_attn_every_n_layers"], 3);
    return readAttention(
        config, sizes, config["local_attention"].integer(1, maxContext, 128),
        [&](int layer) { return layer % period != 0; }, rotaryOf);
}

ModelSpec readModernBert(const JsonValue& config) {
    constexpr Choices<Pooling, 2> poolings{{{"cls", Pooling::First}, {"mean", Pooling::Mean}}};
    const std::int64_t width = config["hidden_size"].integer(1, maxWidth, 768);
    const std::int64_t contextLimit = config["max_position_embeddings"].integer(1, maxContext, 8192);
    const ModernBert model{.vocabulary = config["vocab_size"].integer(1, maxVocabulary, 50368),
                           .width = width,
                           .mlpWidth = config["intermediate_size"].integer(1, maxWidth, 1152),
                           .attention = readLocalAttention(config, width, contextLimit),
                           .activation = readActivation(config["hidden_activation"], "gelu"),
                           .normEpsilon = readEpsilon(config["norm_eps"], 1e-5),
                           .normBias = config["norm_bias"].boolean(false),
                           .attentionBias = config["attention_bias"].boolean(false),
                           .mlpBias = config["mlp_bias"].boolean(false),
                           .labels = readTextLabels(config),
                           .headPooling = choose(config["classifier_pooling"], "cls", poolings),
                           .headActivation = readActivation(config["classifier_activation"], "gelu"),
                           .headBias = config["classifier_bias"].boolean(false)};
    const CheckpointNames names{
        .blocks = "layers.", .prefixes = {"model."}, .head = "classifier", .headLayers = {"head"}};
    return {.layers = static_cast<int>(model.attention.size()),
            .textEncoder = TextEncoderSpec{.names = names,
                                           .vocabulary = model.vocabulary,
                                           .contextLimit = contextLimit,
                                           .hidden = std::bind_front(&ModernBert::hidden, model),
                                           .labels = model.labels,
                                           .classify = std::bind_front(&ModernBert::classify, model)}};
}

}  // namespace

ModelFamily modernBertFamily() {
    return {.modelTypes = {"modernbert"}, .classPrefixes = {"ModernBert"}, .read = readModernBert};
}

}  // namespace keel
