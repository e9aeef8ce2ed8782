module;

#include <cmath>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "Common/Format.h"

module Keel.Models;

import :LlamaLayers;
import :LlamaStyle;

namespace keel {

NormedRows::NormedRows(const Value& x, const Norm& shared) : rows(x), norm(shared) {
    if (x.shape().rows() == 1) return;
    rows = normalize(x, shared);
    norm.reset();
}

Value embedTokens(const DecoderInputs& in, const LlamaSizes& sizes, float scale) {
    return embedding(
        in.tokens, "embed_tokens",
        {.entries = sizes.vocabulary, .width = sizes.width, .type = in.type, .scale = scale, .splitsVocabulary = true});
}

Value selfAttention(const Value& x, const std::string& name, const DecoderInputs& in,
                    const SelfAttentionOptions& options) {
    const std::int64_t queryWidth = std::int64_t{options.attention.heads} * options.attention.headSize;
    const std::int64_t keyWidth = std::int64_t{options.attention.kvHeads} * options.attention.headSize;
    const AttentionOptions own = splitHeads(x.graph(), name + ".o_proj.weight", options.attention);
    const std::vector<Projection> projections{{name + ".q_proj", queryWidth, {}, {own.queryShare()}},
                                              {name + ".k_proj", keyWidth, {}, {own.keyShare()}},
                                              {name + ".v_proj", keyWidth, {}, {own.keyShare()}}};
    const Value qkv = joinedLinear(x, name + ".qkv_proj", projections, {.bias = options.qkvBias, .norm = options.norm});
    Value attended = in.attention(qkv, name, own);
    std::optional<Value> residual = options.residual;
    if (options.isLast) attended = in.wanted(attended);
    if (options.isLast && residual) residual = in.wanted(*residual);
    return linear(attended, name + ".o_proj",
                  {.features = x.shape().width(),
                   .bias = options.outputBias,
                   .residual = residual,
                   .inputShare = own.queryShare()});
}

Value gatedMlp(const Value& x, const std::string& name, const GatedMlpOptions& options) {
    const auto& [width, activation, norm, bias, residual, leavesSum] = options;
    const Share share = shareOfFeatures(x.graph(), name + ".down_proj.weight", width);
    const Value hidden =
        gatedLinear(x, name + ".gate_proj", name + ".up_proj",
                    {.features = width, .bias = bias, .activation = activation, .norm = norm, .outputShares = {share}});
    return linear(hidden, name + ".down_proj",
                  {.features = x.shape().width(),
                   .bias = bias,
                   .residual = residual,
                   .inputShare = share,
                   .leavesSum = leavesSum});
}

Router Router::overriddenBy(const JsonValue& expertsKey, const JsonValue& chosenKey) const {
    const Router router{readCount(expertsKey, experts), readCount(chosenKey, chosen), bias};
    if (router.chosen > router.experts) chosenKey.expected(formatted("at most the {} experts", router.experts));
    return router;
}

Value Router::scores(const Value& x, const std::string& name, const std::optional<Norm>& norm) const {
    return linear(
        x, name,
        {.features = experts, .bias = bias, .norm = norm, .fp32Output = true, .quantization = Quantization::None});
}

Value SparseMlps::addTo(const Value& x, const std::string& name, const Norm& norm) const {
    const NormedRows input{x, norm};
    ExpertsOptions options = experts;
    options.chosen = router.chosen;
    options.norm = input.norm;
    options.residual = x;
    options.widthShare = shareOfFeatures(x.graph(), name + ".experts.down_proj", experts.width);
    const Value scores = router.scores(input.rows, name + routerName, input.norm);
    return mixtureOfExperts(input.rows, scores, name + ".experts", options);
}

Value LlamaLayers::operator()(const DecoderInputs& in) const {
    Value x = embedTokens(in, sizes);
    for (int layer = 0; layer < sizes.layers; ++layer) {
        const std::string block = formatted("layers.{}.", layer);
        x = selfAttention(x, block + "self_attn", in,
                          {.attention = attention[layer],
                           .norm = sizes.norm(block + "input_layernorm"),
                           .qkvBias = qkvBias,
                           .outputBias = outputBias,
                           .residual = x,
                           .isLast = layer + 1 == sizes.layers});
        const Norm norm = sizes.norm(block + "post_attention_layernorm");
        x = sparse && sparse->layers[layer] ? sparse->addTo(x, block + "mlp", norm)
                                            : gatedMlp(x, block + "mlp",
                                                       {.width = sizes.mlpWidth,
                                                        .activation = activation,
                                                        .norm = norm,
                                                        .bias = mlpBias,
                                                        .residual = x});
    }
    return x;
}

Value addNormedBranch(const Value& branch, const Norm& norm, const Value& x) {
    const Graph graph = x.graph();
    const float rate = graph.purpose() == Purpose::Training ? graph.policyFor(norm.name + ".weight").dropout : 0;
    if (rate == 0) return normalizeAndAdd(branch, norm, x);
    return add(dropout(normalize(branch, norm), rate, norm.name + ".dropout"), x, norm.name + ".sum");
}

Value GemmaLayers::operator()(const DecoderInputs& in) const {
    Value x = embedTokens(in, sizes, static_cast<float>(std::sqrt(sizes.width)));
    for (int layer = 0; layer < sizes.layers; ++layer) {
        const std::string block = formatted("layers.{}.", layer);
        const bool isLast = layer + 1 == sizes.layers;
        const Value attended = selfAttention(x, block + "self_attn", in,
                                             {.attention = attention[layer],
                                              .norm = sizes.norm(block + "input_layernorm"),
                                              .qkvBias = attentionBias,
                                              .outputBias = attentionBias,
                                              .isLast = isLast});
        x = addNormedBranch(attended, sizes.norm(block + "post_attention_layernorm"), isLast ? in.wanted(x) : x);

        const Value mixed = gatedMlp(x, block + "mlp",
                                     {.width = sizes.mlpWidth,
                                      .activation = activation,
                                      .norm = sizes.norm(block + "pre_feedforward_layernorm")});
        x = addNormedBranch(mixed, sizes.norm(block + "post_feedforward_layernorm"), x);
    }
    return x;
}

GemmaLayers readGemmaLayers(const JsonValue& config, const LlamaSizes& sizes, const LayerAttention& attention) {
    GemmaLayers model{.sizes = sizes,
                      .attention = attention,
                      .activation = readActivation(config["hidden_activation"], "gelu_pytorch_tanh"),
                      .attentionBias = config.optional("attention_bias").boolean(false)};
    const auto scale = static_cast<float>(1 / std::sqrt(config["query_pre_attn_scalar"].number(1e-6, 1e15, 256)));
    for (AttentionOptions& layer : model.attention) layer.scale = scale;
    return model;
}

}  // namespace keel
