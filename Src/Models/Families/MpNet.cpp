// MPNet adds to each attention score a learnt bias for the distance between its tokens, as T5 does.
module;

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "Common/Format.h"
#include "Formats/Limits.h"

module Keel.Models;

import :BertStyle;

namespace keel {
namespace {

using namespace formats;

// transformers fixes these, whatever config.json says.
constexpr int usedBuckets = 32;
constexpr int furthest = 128;
constexpr std::int32_t padId = 1;

/// Each direction has half of the buckets: one for each distance below 8, and then two for each doubling.
std::int32_t bucketOf(int distance) {
    const int length = std::abs(distance);
    const auto halfDoublings = static_cast<int>(std::bit_width(static_cast<unsigned>(length * length / 64))) - 1;
    return (distance > 0 ? usedBuckets / 2 : 0) + (length < 8 ? length : 8 + std::min(halfDoublings, 7));
}

struct MpNet {
    Value operator()(const TextInputs& in) const {
        const BertBlockNames names{.query = "attention.attn.q",
                                   .key = "attention.attn.k",
                                   .value = "attention.attn.v",
                                   .attentionOutput = "attention.attn.o",
                                   .attentionNorm = "attention.LayerNorm"};
        Value x = embedding(in.tokens, "embeddings.word_embeddings", {vocabulary, sizes.width, in.type});
        x = embedding(in.positions, "embeddings.position_embeddings", {positions, sizes.width, in.type, x});
        x = normalize(x, sizes.norm("embeddings.LayerNorm"));
        const Value bias = distanceBias(x.graph(), in.type);
        for (int layer = 0; layer < sizes.layers; ++layer)
            x = bertBlock(x, formatted("encoder.layer.{}.", layer), in.offsets, sizes, names, bias);
        return x;
    }

    Value distanceBias(Graph graph, DType type) const {
        std::vector<std::int32_t> ofDistances;
        for (int distance = -furthest; distance <= furthest; ++distance) ofDistances.push_back(bucketOf(distance));
        const Value ids =
            graph.constant("buckets", DType::I32, {std::ssize(ofDistances)}, std::as_bytes(std::span{ofDistances}));
        return embedding(ids, "encoder.relative_attention_bias",
                         {.entries = buckets, .width = sizes.heads, .type = type, .mayQuantize = false});
    }

    BertSizes sizes;
    std::int64_t vocabulary;
    std::int64_t positions;
    std::int64_t buckets;
};

ModelSpec readMpNet(const JsonValue& config) {
    const MpNet model{.sizes = BertSizes::read(config),
                      .vocabulary = config["vocab_size"].integer(1, maxVocabulary, 30527),
                      .positions = config["max_position_embeddings"].integer(padId + 2, maxContext, 512),
                      .buckets = config["relative_attention_num_buckets"].integer(usedBuckets, maxCount, usedBuckets)};
    return withBertHead(config, model.sizes, {.hidden = "classifier.dense", .output = "classifier.out_proj"},
                        {.names = {.blocks = "encoder.", .prefixes = {"mpnet."}, .headLayers = {"classifier"}},
                         .vocabulary = model.vocabulary,
                         .contextLimit = model.positions - padId - 1,
                         .hidden = model,
                         .positionsAfterId = padId});
}

}  // namespace

ModelFamily mpNetFamily() {
    return {.modelTypes = {"mpnet"}, .classPrefixes = {"MPNet"}, .read = readMpNet};
}

}  // namespace keel
