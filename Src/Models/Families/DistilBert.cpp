// DistilBERT is BERT under other names, with no segments.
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

using namespace formats;

struct DistilBert {
    Value operator()(const TextInputs& in) const {
        const BertBlockNames names{.query = "attention.q_lin",
                                   .key = "attention.k_lin",
                                   .value = "attention.v_lin",
                                   .attentionOutput = "attention.out_lin",
                                   .attentionNorm = "sa_layer_norm",
                                   .mlpInput = "ffn.lin1",
                                   .mlpOutput = "ffn.lin2",
                                   .mlpNorm = "output_layer_norm"};
        Value x = embedding(in.tokens, "embeddings.word_embeddings", {vocabulary, sizes.width, in.type});
        // Sinusoidal positions are stored like learnt ones.
        x = embedding(in.positions, "embeddings.position_embeddings", {positions, sizes.width, in.type, x});
        x = normalize(x, sizes.norm("embeddings.LayerNorm"));
        for (int layer = 0; layer < sizes.layers; ++layer)
            x = bertBlock(x, formatted("transformer.layer.{}.", layer), in.offsets, sizes, names);
        return x;
    }

    BertSizes sizes;
    std::int64_t vocabulary;
    std::int64_t positions;
};

BertSizes readSizes(const JsonValue& config) {
    const JsonValue heads = config["num_attention_heads"].orElse(config["n_heads"]);
    BertSizes sizes{.width = config["hidden_size"].orElse(config["dim"]).integer(1, maxWidth, 768),
                    .mlpWidth = config["hidden_dim"].integer(1, maxWidth, 3072),
                    .layers = readCount(config["num_hidden_layers"].orElse(config["n_layers"]), 6),
                    .heads = readCount(heads, 12),
                    .normEpsilon = 1e-12F,
                    .activation = readActivation(config["activation"], "gelu")};
    sizes.headSize = evenHeadSize(sizes.width, sizes.heads, heads);
    return sizes;
}

ModelSpec readDistilBert(const JsonValue& config) {
    const DistilBert model{.sizes = readSizes(config),
                           .vocabulary = config["vocab_size"].integer(1, maxVocabulary, 30522),
                           .positions = config["max_position_embeddings"].integer(1, maxContext, 512)};
    return withBertHead(
        config, model.sizes, {.hidden = "pre_classifier", .activation = Activation::Relu},
        {.names = {.blocks = "transformer.", .prefixes = {"distilbert."}, .headLayers = {"pre_classifier"}},
         .vocabulary = model.vocabulary,
         .contextLimit = model.positions,
         .hidden = model});
}

}  // namespace

ModelFamily distilBertFamily() {
    return {.modelTypes = {"distilbert"}, .classPrefixes = {"DistilBert"}, .read = readDistilBert};
}

}  // namespace keel
