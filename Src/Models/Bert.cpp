module;

#include <optional>
#include <string>
#include <vector>

#include "Substitutes/Formatted.h"

module Keel.Models;

import Keel.Operations;
import :Encoder;

namespace keel {

TextResults bert(const ModelConfig& model, const PackedTexts& in, const TextEncoderOptions& options) {
    const DType type = options.type.value();
    const Quantization quantization = options.quantization;
    const auto norm = [&](const std::string& name) {
        return Norm{name + ".LayerNorm", NormKind::Layer, model.normEpsilon};
    };
    const auto rejoin = [&](const Value& x, const Value& branch, const std::string& name) {
        const LinearOptions dense{.features = model.width, .residual = x, .quantization = quantization};
        return normalize(linear(branch, name + ".dense", dense), norm(name));
    };

    Value x = embedding(in.tokens, "embeddings.word_embeddings", {model.vocabulary, model.width, type});
    x = embedding(in.segments, "embeddings.token_type_embeddings", {model.segments, model.width, type, x});
    x = embedding(in.positions, "embeddings.position_embeddings", {model.contextLimit, model.width, type, x});
    x = normalize(x, norm("embeddings"));
    for (int layer = 0; layer < model.layers; ++layer) {
        const std::string block = formatted("encoder.layer.{}.", layer);
        const std::string self = block + "attention.self";

        const Value qkv =
            joinedLinear(x, self + ".qkv",
                         {{self + ".query", model.width}, {self + ".key", model.width}, {self + ".value", model.width}},
                         {.quantization = quantization});
        const Value attended = bidirectionalAttention(qkv, self, in.offsets, {model.heads, model.headSize});
        x = rejoin(x, attended, block + "attention.output");

        const Value hidden =
            linear(x, block + "intermediate.dense",
                   {.features = model.hiddenWidth, .activation = model.activation, .quantization = quantization});
        x = rejoin(x, hidden, block + "output");
    }

    const Value embeddings = pool(x, in.offsets, {model.sentence.poolings, model.sentence.unitLength, true});
    if (model.labels.empty()) return {embeddings};
    const Value first = pool(x, in.offsets, {.poolings = {Pooling::First}}, "pooler");
    const Value pooled = linear(first, "pooler.dense", {.features = model.width, .activation = Activation::Tanh});
    return {embeddings, linear(pooled, "classifier", {.features = std::ssize(model.labels), .fp32Output = true})};
}

}  // namespace keel
