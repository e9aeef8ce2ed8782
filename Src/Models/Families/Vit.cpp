module;

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "Common/Format.h"

module Keel.Models;

import :BertStyle;
import :ImageStyle;

namespace keel {
namespace {

/// An int32 constant of `indexOf(i)` for each i below the count.
Value indices(Graph graph, std::string_view name, std::int64_t count, const auto& indexOf) {
    std::vector<std::int32_t> values(count);
    for (std::int64_t i = 0; i < count; ++i) values[i] = static_cast<std::int32_t>(indexOf(i));
    return graph.constant(formatted("{}({})", name, count), DType::I32, {count}, std::as_bytes(std::span{values}));
}

struct Vit {
    /// Each image's class token, ahead of the last norm.
    Value operator()(const Value& pixels) const {
        const std::int64_t images = pixels.shape()[0];
        const Value offsets = imageStarts(pixels.graph(), images + 1, tokens);

        Value x = embed(pixels);
        for (int layer = 0; layer < sizes.layers; ++layer) {
            const std::string block = formatted("encoder.layer.{}.", layer);
            Value attended = bertAttention(x, block + "attention.attention", offsets, sizes,
                                           {.bias = qkvBias, .norm = sizes.norm(block + "layernorm_before")});
            if (layer + 1 == sizes.layers) {  // From here on, only the class tokens matter.
                const Value starts = imageStarts(pixels.graph(), images, tokens);
                attended = pickRows(attended, starts);
                x = pickRows(x, starts);
            }
            x = linear(attended, block + "attention.output.dense", {.features = sizes.width, .residual = x});

            const Value mixed = linear(x, block + "intermediate.dense",
                                       {.features = sizes.mlpWidth,
                                        .activation = sizes.activation,
                                        .norm = sizes.norm(block + "layernorm_after")});
            x = linear(mixed, block + "output.dense", {.features = sizes.width, .residual = x});
        }
        return x;
    }

    /// Each image gets a row for the class token, and then one for each patch.
    Value embed(const Value& pixels) const {
        const auto perRow = [&](std::string_view name, auto indexOf) {
            return indices(pixels.graph(), name, pixels.shape()[0] * tokens,
                           [&](std::int64_t row) { return indexOf(row / tokens, row % tokens); });
        };
        Value x = linear(patches(pixels, patchHeight, patchWidth), "embeddings.patch_embeddings.projection",
                         {.features = sizes.width});
        x = pickRows(x, perRow("patch", [&](auto image, auto place) {
                         return place > 0 ? image * (tokens - 1) + place - 1 : -1;
                     }));
        x = embedding(perRow("class", [](auto, auto place) { return -place; }), "embeddings.cls_token",
                      {1, sizes.width, x.type(), x});
        return embedding(perRow("position", [](auto, auto place) { return place; }), "embeddings.position_embeddings",
                         {tokens, sizes.width, x.type(), x});
    }

    BertSizes sizes;
    int patchHeight;
    int patchWidth;
    std::int64_t tokens;  ///< Of each image.
    bool qkvBias;
};

ModelSpec readVit(const JsonValue& config) {
    const auto [height, width] = readSides(config["image_size"], 224);
    const auto [patchHeight, patchWidth] = readSides(config["patch_size"], 16);
    if (patchHeight > height || patchWidth > width) config["patch_size"].expected("no more than image_size");

    const ClassLabels labels = readLabels(config, "ForImageClassification");
    const Vit model{.sizes = BertSizes::read(config),
                    .patchHeight = patchHeight,
                    .patchWidth = patchWidth,
                    .tokens = 1 + std::int64_t{height / patchHeight} * (width / patchWidth),
                    .qkvBias = config["qkv_bias"].boolean(true)};
    const Norm lastNorm = model.sizes.norm("layernorm");
    const LinearOptions logits{.features = std::ssize(labels.names), .norm = lastNorm, .fp32Output = true};
    const CheckpointNames names{.blocks = "encoder.",
                                .prefixes = {"vit."},
                                .head = "classifier",
                                .spellings = {{"cls_token", "cls_token.weight"},
                                              {"position_embeddings", "position_embeddings.weight"},
                                              {"layers.", "encoder.layer."},
                                              {"q_proj", "attention.query"},
                                              {"k_proj", "attention.key"},
                                              {"v_proj", "attention.value"},
                                              {"o_proj", "output.dense"},
                                              {"mlp.fc1", "intermediate.dense"},
                                              {"mlp.fc2", "output.dense"}}};
    return {
        .layers = model.sizes.layers,
        .imageEncoder = ImageEncoderSpec{.names = names,
                                         .image = {readCount(config["num_channels"], 3), height, width},
                                         .tokens = model.tokens,
                                         .labels = labels,
                                         .classify = [=](const Value& x) { return linear(x, "classifier", logits); },
                                         .embed = [=](const Value& x) { return normalize(x, lastNorm); },
                                         .hidden = model}};
}

}  // namespace

ModelFamily vitFamily() {
    return {.modelTypes = {"vit"}, .classPrefixes = {"ViT"}, .read = readVit};
}

}  // namespace keel
