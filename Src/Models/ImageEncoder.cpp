module;

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "Compute/Require.h"

module Keel.Models;

import :Encoder;
import :Support;

namespace keel {
namespace {

Plan planImages(const DeviceSpec& target, const ModelConfig& model, const ImageEncoderOptions& given) {
    const ImageEncoderOptions options = ImageEncoder::resolve(target, model, given);
    std::vector<Graph> graphs;
    const Ladder ladder{graphs, 1, options.batch.value(), [&](std::int64_t images) {
                            Graph graph{target};
                            const ImageShape& image = model.image;
                            const Value pixels = graph.input("pixels", options.type.value(),
                                                             {images, image.channels, image.height, image.width});
                            graph.output("logits", vit(model, pixels, options.quantization));
                            return graph;
                        }};
    return Plan{graphs};
}

}  // namespace

void ImageEncoderOptions::setWeights(std::string_view format) {
    readWeightsName(format, type, quantization);
}

ImageEncoder::ImageEncoder(IExecutionContext& context, const ModelConfig& model, const Weights& weights,
                           const ImageEncoderOptions& options)
    : network_(bindCheckpoint(context, model, planImages(context.getSpec(), model, options), weights,
                              {options.replay, options.onProgress, options.memory})) {}

Footprint ImageEncoder::footprint(const DeviceSpec& target, const ModelConfig& model,
                                  const ImageEncoderOptions& options) {
    return planImages(target, model, options).footprint();
}

ImageEncoderOptions ImageEncoder::resolve(const DeviceSpec& target, const ModelConfig& model,
                                          ImageEncoderOptions options) {
    constexpr std::int64_t mostTokens = 1 << 24;
    require(model.family == ModelFamily::Vit, "expected a vit model, which takes images; found a {} model",
            toString(model.family));
    require(!model.labels.empty(),
            "this vit model has no classifier: its architecture is not ViTForImageClassification");
    checkCounts(model);
    const int batch = options.batch.value_or(target.type == DeviceType::Cpu ? 4 : 64);
    require(batch > 0 && batch * model.contextLimit <= mostTokens,
            "expected a batch of one image or more, with up to {} tokens in all; found {} of {} tokens", mostTokens,
            batch, model.contextLimit);
    options.type = resolveType(model, options.type, options.quantization);
    options.batch = batch;
    return options;
}

}  // namespace keel
