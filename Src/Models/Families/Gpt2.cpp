module;

#include <cmath>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Formats/Limits.h"

module Keel.Models;

namespace keel {
namespace {

using namespace formats;

struct Gpt2 {
    Value hidden(const DecoderInputs& in) const {
        const float scale = scalesScores ? 1 / std::sqrt(static_cast<float>(headSize)) : 1;
        Value x = embedding(
            in.tokens, "wte",
            {.entries = vocabulary, .width = width, .type = in.type, .mayQuantize = false, .splitsVocabulary = true});
        x = embedding(in.positions, "wpe", {contextLimit, width, in.type, x});
        for (int layer = 0; layer < layers; ++layer) {
            const std::string block = formatted("h.{}.", layer);

            const float layerScale = scalesScoresByLayer ? scale / static_cast<float>(layer + 1) : scale;
            const AttentionOptions own = splitHeads(x.graph(), block + "attn.c_proj.weight",
                                                    AttentionOptions{heads, heads, headSize, layerScale});
            const Value qkv = linear(x, block + "attn.c_attn",
                                     {.features = 3 * width,
                                      .norm = norm(block + "ln_1"),
                                      .transposed = true,
                                      .outputShares = {own.queryShare()}});
            Value attended = in.attention(qkv, block + "attn", own);
            if (layer + 1 == layers) {
                attended = in.wanted(attended);
                x = in.wanted(x);
            }
            x = linear(attended, block + "attn.c_proj",
                       {.features = width, .residual = x, .transposed = true, .inputShare = own.queryShare()});

            const Share share = shareOfFeatures(x.graph(), block + "mlp.c_proj.weight", mlpWidth);
            const Value mixed = linear(x, block + "mlp.c_fc",
                                       {.features = mlpWidth,
                                        .activation = activation,
                                        .norm = norm(block + "ln_2"),
                                        .transposed = true,
                                        .outputShares = {share}});
            x = linear(mixed, block + "mlp.c_proj",
                       {.features = width, .residual = x, .transposed = true, .inputShare = share});
        }
        return x;
    }

    Norm norm(std::string name) const { return {std::move(name), NormKind::Layer, normEpsilon}; }

    std::int64_t vocabulary;
    std::int64_t width;
    std::int64_t mlpWidth;
    std::int64_t contextLimit;
    int layers;
    int heads;
    int headSize;
    float normEpsilon;
    Activation activation;
    bool tiedEmbeddings;
    bool scalesScores;         ///< They are divided by the root of the head size.
    bool scalesScoresByLayer;  ///< They are divided by the layer's number, counted from one.
};

ModelSpec readGpt2(const JsonValue& config) {
    const std::int64_t width = config["hidden_size"].orElse(config["n_embd"]).integer(1, maxWidth, 768);
    const JsonValue heads = config["num_attention_heads"].orElse(config["n_head"]);
    const Gpt2 model{
        .vocabulary = config["vocab_size"].integer(1, maxVocabulary, 50257),
        .width = width,
        .mlpWidth = config.optional("n_inner").integer(1, maxWidth, 4 * width),
        .contextLimit = config["max_position_embeddings"].orElse(config["n_positions"]).integer(1, maxContext, 1024),
        .layers = readCount(config["num_hidden_layers"].orElse(config["n_layer"]), 12),
        .heads = readCount(heads, 12),
        .headSize = evenHeadSize(width, readCount(heads, 12), heads),
        .normEpsilon = readEpsilon(config["layer_norm_epsilon"], 1e-5),
        .activation = readActivation(config["activation_function"], "gelu_new"),
        .tiedEmbeddings = config["tie_word_embeddings"].boolean(true),
        .scalesScores = config["scale_attn_weights"].boolean(true),
        .scalesScoresByLayer = config["scale_attn_by_inverse_layer_idx"].boolean(false),
    };
    requireFullAttention(config, model.contextLimit);

    CheckpointNames names{.blocks = "h.",
                          .prefixes = {"transformer."},
                          .head = "lm_head",
                          .ignored = {".attn.bias", ".attn.masked_bias"}};
    if (model.tiedEmbeddings) names.tiedTo = "wte";
    // A few huge activations meet it, so FP8 here would double the perplexity, and Int8 add 5%.
    const DecoderHead head{.norm = model.norm("ln_f"), .mayQuantize = false, .splitsVocabulary = true};
    return {.layers = model.layers,
            .decoder = DecoderSpec{.names = names,
                                   .vocabulary = model.vocabulary,
                                   .contextLimit = model.contextLimit,
                                   .stopIds = {50256},
                                   .hidden = std::bind_front(&Gpt2::hidden, model),
                                   .head = head}};
}

}  // namespace

ModelFamily gpt2Family() {
    return {.modelTypes = {"gpt2"}, .classPrefixes = {"GPT2"}, .read = readGpt2};
}

}  // namespace keel
