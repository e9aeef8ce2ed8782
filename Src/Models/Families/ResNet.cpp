module;

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Common/Require.h"
#include "Formats/Limits.h"

module Keel.Models;

import :ImageStyle;

namespace keel {
namespace {

/// A convolution that keeps the size of the image but for its stride, and its batch norm.
Value layer(const Value& x, const std::string& name, ConvolutionOptions options) {
    options.padding = options.size.height / 2;
    options.bias = false;
    options.batchNorm = BatchNorm{name + ".normalization"};
    return convolution(x, name + ".convolution", options);
}

struct ResNet {
    struct Stage {
        std::int64_t width;
        int blocks;
    };

    /// The mean of each image's last features.
    Value operator()(const Value& pixels) const {
        const Quantization quantization = pixels.graph().policyFor("encoder.").quantization;
        require(quantization == Quantization::None, "a resnet model's convolutions have no {}: use fp16 or bf16",
                toString(quantization));
        Value x =
            layer(pixels, "embedder.embedder",
                  {.features = stemWidth, .size = 7, .stride = 2, .activation = activation, .channelsFirst = true});
        x = maxPool(x, {.size = 3, .stride = 2, .padding = 1}, "embedder.pooler");
        for (std::size_t stage = 0; stage < stages.size(); ++stage) {
            for (int index = 0; index < stages[stage].blocks; ++index) {
                const int stride = index == 0 && (stage > 0 || stridesFirstStage) ? 2 : 1;
                x = block(x, formatted("encoder.stages.{}.layers.{}.", stage, index), stages[stage].width, stride);
            }
        }
        return globalPool(x, Pooling::Mean, "pooler");
    }

    Value block(const Value& x, const std::string& name, std::int64_t width, int stride) const {
        constexpr Activation relu = Activation::Relu;  // Within a block, transformers ignores hidden_act.
        const bool keepsShape = x.shape().width() == width && stride == 1;
        const Value shortcut = keepsShape ? x : layer(x, name + "shortcut", {.features = width, .stride = stride});
        if (!isBottleneck) {
            const Value y =
                layer(x, name + "layer.0", {.features = width, .size = 3, .stride = stride, .activation = relu});
            return layer(y, name + "layer.1",
                         {.features = width, .size = 3, .residual = shortcut, .activation = activation});
        }
        const auto [first, second] = stridesFirstLayer ? std::pair{stride, 1} : std::pair{1, stride};
        Value y = layer(x, name + "layer.0", {.features = width / 4, .stride = first, .activation = relu});
        y = layer(y, name + "layer.1", {.features = width / 4, .size = 3, .stride = second, .activation = relu});
        return layer(y, name + "layer.2", {.features = width, .residual = shortcut, .activation = activation});
    }

    std::int64_t stemWidth;
    std::vector<Stage> stages;
    bool isBottleneck;
    bool stridesFirstStage;
    bool stridesFirstLayer;  ///< Of a bottleneck, as in the paper. Otherwise it is the second, as in "v1.5".
    Activation activation;
};

std::vector<std::int64_t> readList(const JsonValue& list, std::int64_t least, std::int64_t most,
                                   std::vector<std::int64_t> usual) {
    if (!list.exists()) return usual;
    std::vector<std::int64_t> numbers;
    for (const JsonValue& number : list.elements()) numbers.push_back(number.integer(least, most));
    return numbers;
}

ModelSpec readResNet(const JsonValue& config) {
    const std::string_view kind = config["layer_type"].text("bottleneck");
    if (kind != "basic" && kind != "bottleneck") config["layer_type"].expected("basic or bottleneck");
    ResNet model{.stemWidth = config["embedding_size"].integer(1, formats::maxWidth, 64),
                 .isBottleneck = kind == "bottleneck",
                 .stridesFirstStage = config["downsample_in_first_stage"].boolean(false),
                 .stridesFirstLayer = config["downsample_in_bottleneck"].boolean(false),
                 .activation = readActivation(config["hidden_act"], "relu")};

    const auto widths =
        readList(config["hidden_sizes"], model.isBottleneck ? 4 : 1, formats::maxWidth, {256, 512, 1024, 2048});
    const auto depths = readList(config["depths"], 1, formats::maxCount, {3, 4, 6, 3});
    if (depths.empty() || depths.size() != widths.size()) config["depths"].expected("one for each of hidden_sizes");
    int blocks = 0;
    for (std::size_t stage = 0; stage < depths.size(); ++stage) {
        blocks += model.stages.emplace_back(ResNet::Stage{widths[stage], static_cast<int>(depths[stage])}).blocks;
        if (blocks > formats::maxCount) config["depths"].expected(formatted("at most {} in all", formats::maxCount));
    }

    const ClassLabels labels = readLabels(config, "ForImageClassification");
    const CheckpointNames names{
        .blocks = "encoder.", .prefixes = {"resnet."}, .head = "classifier.1", .ignored = {"num_batches_tracked"}};
    const LinearOptions logits{.features = std::ssize(labels.names), .fp32Output = true};
    return {.layers = blocks,
            .imageEncoder = ImageEncoderSpec{.names = names,
                                             .image = readInputShape(config, 224),
                                             .labels = labels,
                                             .classify = [=](const Value& x) { return linear(x, names.head, logits); },
                                             .embed = std::identity{},
                                             .hidden = model,
                                             .takesAnySize = true,
                                             .processor = "ConvNext"}};
}

}  // namespace

ModelFamily resNetFamily() {
    return {.modelTypes = {"resnet"}, .classPrefixes = {"ResNet"}, .read = readResNet};
}

}  // namespace keel
