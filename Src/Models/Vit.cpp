module;

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "Substitutes/Formatted.h"

module Keel.Models;

import Keel.Operations;
import :Encoder;

namespace keel {

Value vit(const ModelConfig& model, const Value& pixels, Quantization quantization) {
    // Each image has a row for the class token, and then one for each patch.
    const std::int64_t images = pixels.shape()[0];
    const std::int64_t length = model.contextLimit;
    const auto indices = [&](std::string_view name, std::int64_t count, auto indexOf) {
        std::vector<std::int32_t> values(count);
        for (std::int64_t i = 0; i < count; ++i) values[i] = static_cast<std::int32_t>(indexOf(i));
        return pixels.graph().constant(formatted("{}({})", name, count), DType::I32, {count},
                                       std::as_bytes(std::span{values}));
    };
    const auto perRow = [&](std::string_view name, auto indexOf) {
        return indices(name, images * length, [&](std::int64_t row) { return indexOf(row / length, row % length); });
    };
    const auto starts = [&](std::int64_t count) {
        return indices("starts", count, [&](auto image) { return image * length; });
    };
    const Value offsets = starts(images + 1);
    const auto norm = [&](const std::string& name) { return Norm{name, NormKind::Layer, model.normEpsilon}; };

    Value x = linear(patches(pixels, model.image.patchHeight, model.image.patchWidth),
                     "embeddings.patch_embeddings.projection", {.features = model.width});
    x = pickRows(
        x, perRow("patch", [&](auto image, auto place) { return place > 0 ? image * (length - 1) + place - 1 : -1; }));
    x = embedding(perRow("class", [](auto, auto place) { return -place; }), "embeddings.cls_token",
                  {1, model.width, x.type(), x});
    x = embedding(perRow("position", [](auto, auto place) { return place; }), "embeddings.position_embeddings",
                  {length, model.width, x.type(), x});

    for (int layer = 0; layer < model.layers; ++layer) {
        const std::string block = formatted("encoder.layer.{}.", layer);
        const std::string self = block + "attention.attention";

        const Value qkv = joinedLinear(
            x, self + ".qkv",
            {{self + ".query", model.width}, {self + ".key", model.width}, {self + ".value", model.width}},
            {.bias = model.qkvBias, .norm = norm(block + "layernorm_before"), .quantization = quantization});
        Value attended = bidirectionalAttention(qkv, self, offsets, {model.heads, model.headSize});
        if (layer + 1 == model.layers) {  // From here on, only the class tokens matter.
            attended = pickRows(attended, starts(images));
            x = pickRows(x, starts(images));
        }
        x = linear(attended, block + "attention.output.dense",
                   {.features = model.width, .residual = x, .quantization = quantization});

        const Value hidden = linear(x, block + "intermediate.dense",
                                    {.features = model.hiddenWidth,
                                     .activation = model.activation,
                                     .norm = norm(block + "layernorm_after"),
                                     .quantization = quantization});
        x = linear(hidden, block + "output.dense",
                   {.features = model.width, .residual = x, .quantization = quantization});
    }
    return linear(x, "classifier",
                  {.features = std::ssize(model.labels), .norm = norm("layernorm"), .fp32Output = true});
}

}  // namespace keel
