module;

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Formats/Limits.h"

module Keel.Models;

import :BertStyle;

namespace keel {

BertSizes BertSizes::read(const JsonValue& config) {
    BertSizes sizes{.width = config["hidden_size"].integer(1, formats::maxWidth, 768),
                    .mlpWidth = config["intermediate_size"].integer(1, formats::maxWidth, 3072),
                    .layers = readCount(config["num_hidden_layers"], 12),
                    .heads = readCount(config["num_attention_heads"], 12),
                    .normEpsilon = readEpsilon(config["layer_norm_eps"], 1e-12),
                    .activation = readActivation(config["hidden_act"], "gelu")};
    sizes.headSize = evenHeadSize(sizes.width, sizes.heads, config["num_attention_heads"]);
    return sizes;
}

Value bertAttention(const Value& x, const std::string& name, const Value& offsets, const BertSizes& sizes,
                    const LinearOptions& options) {
    const std::vector<Projection> projections{
        {name + ".query", sizes.width}, {name + ".key", sizes.width}, {name + ".value", sizes.width}};
    const Value qkv = joinedLinear(x, name + ".qkv", projections, options);
    return bidirectionalAttention(qkv, name, offsets, {sizes.heads, sizes.headSize});
}

Value bertBlock(Value x, const std::string& block, const Value& offsets, const BertSizes& sizes,
                const BertBlockNames& names, const std::optional<Value>& distanceBias) {
    const std::vector<Projection> projections{
        {block + names.query, sizes.width}, {block + names.key, sizes.width}, {block + names.value, sizes.width}};
    const Value attended =
        bidirectionalAttention(joinedLinear(x, block + "attention.qkv", projections), block + "attention", offsets,
                               {.heads = sizes.heads, .headSize = sizes.headSize, .distanceBias = distanceBias});
    x = linear(attended, block + names.attentionOutput, {.features = sizes.width, .residual = x});
    x = normalize(x, sizes.norm(block + names.attentionNorm));

    const Value mixed = linear(x, block + names.mlpInput, {.features = sizes.mlpWidth, .activation = sizes.activation});
    x = linear(mixed, block + names.mlpOutput, {.features = sizes.width, .residual = x});
    return normalize(x, sizes.norm(block + names.mlpNorm));
}

BertBody BertBody::read(const JsonValue& config, std::int64_t usualVocabulary) {
    if (config["is_decoder"].isTruthy()) config["is_decoder"].unsupported();
    if (const JsonValue kind = config.optional("position_embedding_type"); kind.text("absolute") != "absolute") {
        kind.unsupported();
    }
    return {.sizes = BertSizes::read(config),
            .vocabulary = config["vocab_size"].integer(1, formats::maxVocabulary, usualVocabulary),
            .positions = config["max_position_embeddings"].integer(1, formats::maxContext, 512),
            .segments = readCount(config["type_vocab_size"], 2)};
}

Value BertBody::operator()(const TextInputs& in) const {
    Value x = embedding(in.tokens, "embeddings.word_embeddings", {vocabulary, sizes.width, in.type});
    x = embedding(in.segments, "embeddings.token_type_embeddings", {segments, sizes.width, in.type, x});
    x = embedding(in.positions, "embeddings.position_embeddings", {positions, sizes.width, in.type, x});
    x = normalize(x, sizes.norm("embeddings.LayerNorm"));
    for (int layer = 0; layer < sizes.layers; ++layer)
        x = bertBlock(x, formatted("encoder.layer.{}.", layer), in.offsets, sizes);
    return x;
}

ModelSpec withBertHead(const JsonValue& config, const BertSizes& sizes, const BertHead& head, TextEncoderSpec encoder) {
    encoder.names.head = head.output;
    encoder.names.spellings = {{"LayerNorm.gamma", "LayerNorm.weight"}, {"LayerNorm.beta", "LayerNorm.bias"}};
    encoder.labels = readTextLabels(config);
    const LinearOptions logits{.features = std::ssize(encoder.labels.names), .fp32Output = true};
    encoder.classify = [=, ofTokens = encoder.labels.areOfTokens](const Value& x, const TextInputs& in) {
        if (ofTokens) return linear(x, "classifier", logits);
        const Value first = pool(x, in.offsets, {.poolings = {Pooling::First}}, "pooler");
        return linear(linear(first, head.hidden, {.features = sizes.width, .activation = head.activation}), head.output,
                      logits);
    };
    return {.layers = sizes.layers, .textEncoder = std::move(encoder)};
}

}  // namespace keel
