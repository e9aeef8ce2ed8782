module;

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "Common/Format.h"
#include "Formats/Limits.h"

module Keel.Models;

import :BertStyle;

namespace keel {
namespace {

struct Bert {
    Value hidden(const TextInputs& in) const {
        Value x = embedding(in.tokens, "embeddings.word_embeddings", {vocabulary, sizes.width, in.type});
        x = embedding(in.segments, "embeddings.token_type_embeddings", {segments, sizes.width, in.type, x});
        x = embedding(in.positions, "embeddings.position_embeddings", {contextLimit, sizes.width, in.type, x});
        x = normalize(x, sizes.norm("embeddings.LayerNorm"));
        for (int layer = 0; layer < sizes.layers; ++layer) {
            const std::string block = formatted("encoder.layer.{}.", layer);
            x = output(x, bertAttention(x, block + "attention.self", in.offsets, sizes), block + "attention.output");
            const Value mixed =
                linear(x, block + "intermediate.dense", {.features = sizes.mlpWidth, .activation = sizes.activation});
            x = output(x, mixed, block + "output");
        }
        return x;
    }

    /// Projects a branch, adds it to the residual stream and normalizes the sum.
    Value output(const Value& x, const Value& branch, const std::string& name) const {
        const Value sum = linear(branch, name + ".dense", {.features = sizes.width, .residual = x});
        return normalize(sum, sizes.norm(name + ".LayerNorm"));
    }

    Value classify(const Value& x, const TextInputs& in) const {
        const Value first = pool(x, in.offsets, {.poolings = {Pooling::First}}, "pooler");
        const Value pooled = linear(first, "pooler.dense", {.features = sizes.width, .activation = Activation::Tanh});
        return linear(pooled, "classifier", {.features = labels, .fp32Output = true});
    }

    BertSizes sizes;
    std::int64_t vocabulary;
    std::int64_t contextLimit;
    int segments;
    std::int64_t labels;
};

ModelSpec readBert(const JsonValue& config) {
    if (config["is_decoder"].isTruthy()) config["is_decoder"].unsupported();
    if (const JsonValue kind = config.optional("position_embedding_type"); kind.text("absolute") != "absolute") {
        kind.unsupported();
    }
    const ClassLabels labels = readLabels(config, "ForSequenceClassification");
    const Bert model{.sizes = BertSizes::read(config),
                     .vocabulary = config["vocab_size"].integer(1, formats::maxVocabulary, 30522),
                     .contextLimit = config["max_position_embeddings"].integer(1, formats::maxContext, 512),
                     .segments = readCount(config["type_vocab_size"], 2),
                     .labels = std::ssize(labels.names)};
    const CheckpointNames names{
        .blocks = "encoder.",
        .prefixes = {"bert."},
        .head = "classifier",
        .spellings = {{"LayerNorm.gamma", "LayerNorm.weight"}, {"LayerNorm.beta", "LayerNorm.bias"}}};
    return {.layers = model.sizes.layers,
            .textEncoder = TextEncoderSpec{.names = names,
                                           .vocabulary = model.vocabulary,
                                           .contextLimit = model.contextLimit,
                                           .segments = model.segments,
                                           .hidden = std::bind_front(&Bert::hidden, model),
                                           .labels = labels,
                                           .classify = std::bind_front(&Bert::classify, model)}};
}

}  // namespace

ModelFamily bertFamily() {
    return {.modelTypes = {"bert"}, .classPrefixes = {"Bert"}, .read = readBert};
}

}  // namespace keel
