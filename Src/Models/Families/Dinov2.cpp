module;

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Formats/Limits.h"

module Keel.Models;

import :BertStyle;
import :ImageStyle;

namespace keel {
namespace {

using Tensors = std::span<const std::vector<float>>;

/// The four stored places that PyTorch's bicubic interpolation blends into one of `count`, with their weights.
std::array<std::pair<std::int64_t, double>, 4> cubicTaps(int place, int count, int stored) {
    constexpr double a = -0.75;
    const double centre = (place + 0.5) * stored / count - 0.5;
    std::array<std::pair<std::int64_t, double>, 4> taps;
    double source = std::floor(centre) - 1;
    for (auto& [index, weight] : taps) {
        const double x = std::abs(source - centre);
        index = std::clamp(static_cast<int>(source++), 0, stored - 1);
        weight = x <= 1 ? ((a + 2) * x - (a + 3)) * x * x + 1 : a * (((x - 5) * x + 8) * x - 4);
    }
    return taps;
}

/// From the class token's row and a square grid of rows, the same for another grid.
std::vector<float> interpolate(const std::vector<float>& stored, int side, Sides grid, std::int64_t width) {
    std::vector<float> positions((1 + std::int64_t{grid.height} * grid.width) * width);
    std::copy_n(stored.begin(), width, positions.begin());
    for (int place = 0; place < grid.height * grid.width; ++place) {
        float* const to = &positions[(1 + place) * width];
        for (const auto& [row, down] : cubicTaps(place / grid.width, grid.height, side)) {
            for (const auto& [column, across] : cubicTaps(place % grid.width, grid.width, side)) {
                const float* const from = &stored[(1 + row * side + column) * width];
                for (std::int64_t i = 0; i < width; ++i) to[i] += static_cast<float>(down * across) * from[i];
            }
        }
    }
    return positions;
}

/// A stored tensor with each of its rows multiplied by its layer scale.
Value scaled(const Value& x, const std::string& name, const TensorShape& shape, const std::string& scale,
             Quantization quantization = Quantization::None) {
    const auto multiply = [](Tensors stored) {
        std::vector<float> values = stored[0];
        const std::size_t width = values.size() / stored[1].size();
        for (std::size_t row = 0; row < stored[1].size(); ++row) {
            for (float& value : std::span{values}.subspan(row * width, width)) value *= stored[1][row];
        }
        return values;
    };
    const WeightOptions::Part part{
        .name = name + ".scaled",
        .rows = shape[0],
        .derivation = Derivation{{{name, shape}, {scale + ".lambda1", {shape[0]}}}, multiply}};
    return x.graph().weight(part.name, x.type(), shape, {.parts = {part}, .quantization = quantization});
}

/// residual + scale * linear(x). The layer scale is folded into the layer as it loads, and so costs nothing.
Value addScaled(const Value& residual, const Value& x, const std::string& name, const std::string& scale) {
    const std::int64_t width = residual.shape().width();
    const Quantization quantization = x.graph().policyFor(name + ".weight").quantization;
    const Value weight = scaled(x, name + ".weight", {width, x.shape().width()}, scale, quantization);
    return matmul(x, weight, {.bias = scaled(x, name + ".bias", {width}, scale), .residual = residual}, name);
}

struct Dinov2 {
    std::int64_t tokens() const { return 1 + std::int64_t{grid.height} * grid.width; }

    /// Each image's class token, and for a classifier the mean of its patches after that.
    Value operator()(const Value& pixels) const {
        const std::int64_t images = pixels.shape()[0];
        const Value offsets = imageStarts(pixels.graph(), images + 1, tokens());
        Value x = reshape(embed(pixels), {images * tokens(), sizes.width});
        for (int layer = 0; layer < sizes.layers; ++layer) {
            const std::string block = formatted("encoder.layer.{}.", layer);
            Value attended = bertAttention(x, block + "attention.attention", offsets, sizes,
                                           {.bias = qkvBias, .norm = sizes.norm(block + "norm1")});
            if (layer + 1 == sizes.layers && !classifies) {  // From here on, only the class tokens matter.
                const Value starts = imageStarts(pixels.graph(), images, tokens());
                attended = pickRows(attended, starts);
                x = pickRows(x, starts);
            }
            x = addScaled(x, attended, block + "attention.output.dense", block + "layer_scale1");
            x = addScaled(x, mix(x, block), block + (isGated ? "mlp.weights_out" : "mlp.fc2"), block + "layer_scale2");
        }
        x = normalize(x, sizes.norm("layernorm"));
        if (!classifies) return x;

        x = reshape(x, {images, tokens(), sizes.width});
        const Value mean = reduce(slice(x, 1, 1, tokens() - 1), Reduction::Mean, {.axes = {1}, .keepAxes = true});
        return reshape(concatenate({slice(x, 1, 0, 1), mean}, 2), {images, 2 * sizes.width});
    }

    /// [images, tokens, width]: the class token, and then the patches.
    Value embed(const Value& pixels) const {
        const std::int64_t images = pixels.shape()[0];
        const Value x = linear(patches(pixels, patch.height, patch.width), "embeddings.patch_embeddings.projection",
                               {.features = sizes.width});
        const Value classToken = pixels.graph().weight("embeddings.cls_token", x.type(), {1, 1, sizes.width});
        return concatenate(
                   {broadcast(classToken, {images, 1, sizes.width}), reshape(x, {images, tokens() - 1, sizes.width})},
                   1) +
               positions(x);
    }

    Value positions(const Value& x) const {
        const std::string name = "embeddings.position_embeddings";
        const Derivation resize{
            {{name, {1 + std::int64_t{storedSide} * storedSide, sizes.width}}},
            [*this](Tensors stored) { return interpolate(stored[0], storedSide, grid, sizes.width); }};
        const WeightOptions::Part part{
            .name = formatted("{}.{}x{}", name, grid.height, grid.width), .rows = tokens(), .derivation = resize};
        return x.graph().weight(part.name, x.type(), {tokens(), sizes.width}, {.parts = {part}});
    }

    /// The first half of the MLP.
    Value mix(const Value& x, const std::string& block) const {
        const Norm norm = sizes.norm(block + "norm2");
        if (!isGated)
            return linear(x, block + "mlp.fc1",
                          {.features = sizes.mlpWidth, .activation = sizes.activation, .norm = norm});
        return gate(linear(x, block + "mlp.weights_in", {.features = 2 * sizes.mlpWidth, .norm = norm}),
                    Activation::Silu);
    }

    BertSizes sizes;
    Sides patch;
    Sides grid;      ///< Of the patches in an image.
    int storedSide;  ///< Of the grid that the positions were learnt for.
    bool qkvBias;
    bool isGated;
    bool classifies;
};

BertSizes readSizes(const JsonValue& config, bool isGated) {
    BertSizes sizes = BertSizes::read(config);
    sizes.normEpsilon = readEpsilon(config["layer_norm_eps"], 1e-6);
    if (readCount(config["head_dim"], sizes.headSize) != sizes.headSize) config["head_dim"].unsupported();
    const auto width = static_cast<double>(sizes.width);
    sizes.mlpWidth = static_cast<std::int64_t>(width * config["mlp_ratio"].number(2 / width, 64, 4));
    if (isGated) sizes.mlpWidth = (sizes.mlpWidth * 2 / 3 + 7) / 8 * 8;
    return sizes;
}

ModelSpec readDinov2(const JsonValue& config) {
    const Sides learnt = readSides(config["image_size"], 224);
    const Sides patch = readSides(config["patch_size"], 14);
    const ImageShape image = readInputShape(config, learnt);
    if (patch.height > std::min(learnt.height, image.height) || patch.width > std::min(learnt.width, image.width))
        config["patch_size"].expected("no more than image_size, or than the size of an input");
    if (learnt.height / patch.height != learnt.width / patch.width)
        config["image_size"].expected("as many patches down as across");

    const ClassLabels labels = readLabels(config, "ForImageClassification");
    const bool isGated = config["use_swiglu_ffn"].boolean(false);
    const Dinov2 model{.sizes = readSizes(config, isGated),
                       .patch = patch,
                       .grid = {image.height / patch.height, image.width / patch.width},
                       .storedSide = learnt.height / patch.height,
                       .qkvBias = config["qkv_bias"].boolean(true),
                       .isGated = isGated,
                       .classifies = !labels.names.empty()};
    const CheckpointNames names{.blocks = "encoder.",
                                .prefixes = {"dinov2."},
                                .head = "classifier",
                                .spellings = {{"q_proj", "attention.query"},
                                              {"k_proj", "attention.key"},
                                              {"v_proj", "attention.value"},
                                              {"o_proj", "output.dense"}}};
    const LinearOptions logits{.features = std::ssize(labels.names), .fp32Output = true};
    return {.layers = model.sizes.layers,
            .imageEncoder =
                ImageEncoderSpec{.names = names,
                                 .image = image,
                                 .tokens = model.tokens(),
                                 .labels = labels,
                                 .classify = [=](const Value& x) { return linear(x, "classifier", logits); },
                                 .embed = [width = model.sizes.width](const Value& x) { return slice(x, 1, 0, width); },
                                 .hidden = model,
                                 .takesAnySize = true,
                                 .processor = "Bit"}};
}

}  // namespace

ModelFamily dinov2Family() {
    return {.modelTypes = {"dinov2"}, .classPrefixes = {"Dinov2"}, .read = readDinov2};
}

}  // namespace keel
