module;

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "Common/Require.h"

module Keel.Models;

import Keel.Operations;
import :Checkpoint;
import :ShapeBuckets;

namespace keel {
namespace {

Plan planImages(const DeviceSpec& target, const ModelConfig& model, const ImageEncoderOptions& given) {
    const ImageEncoderOptions options = ImageEncoder::resolve(target, model, given);
    const ImageEncoderSpec& encoder = model.spec().imageEncoder.value();
    const auto graphOf = [&](std::int64_t images) {
        Graph graph{target, detail::quantizeBlocks(model, encoder.names, options.quantization)};
        const auto [channels, height, width] = encoder.image;
        const Value pixels = graph.input("pixels", options.type.value(), {images, channels, height, width});
        const Value hidden = encoder.hidden ? encoder.hidden(pixels) : pixels;
        if (!encoder.labels.names.empty()) {
            const Value logits = encoder.classify(hidden);
            detail::requireLogits(model, logits, {images, std::ssize(encoder.labels.names)});
            graph.output("logits", logits);
        }
        if (encoder.embed) {
            const Value rows = encoder.embed(hidden);
            require(rows.shape().rank() == 2 && rows.shape()[0] == images,
                    "expected the {} family to give an embedding for each of {} images, found {}", model.modelType,
                    images, toString(rows.shape()));
            graph.output("embeddings", cast(rows, DType::F32));
        }
        return graph;
    };
    std::vector<Graph> graphs;
    const ShapeBuckets buckets{graphs, 1, options.batch.value(), graphOf};
    Plan plan{graphs};
    detail::requireBlocks(model, encoder.names, plan);
    return plan;
}

Network load(IExecutionContext& context, const ModelConfig& model, const WeightsView& weights,
             const ImageEncoderOptions& options) {
    const Plan plan = planImages(context.getSpec(), model, options);
    return bindCheckpoint(context, model, model.spec().imageEncoder.value().names, plan, weights,
                          {options.replay, options.onProgress, options.memory});
}

}  // namespace

void ImageEncoderOptions::setWeights(std::string_view format) {
    detail::readWeightsName(format, type, quantization);
}

ImageEncoder::ImageEncoder(IExecutionContext& context, const ModelConfig& model, const WeightsView& weights,
                           const ImageEncoderOptions& options)
    : network_(load(context, model, weights, options)) {}

Footprint ImageEncoder::footprint(const DeviceSpec& target, const ModelConfig& model,
                                  const ImageEncoderOptions& options) {
    return planImages(target, model, options).footprint();
}

ImageEncoderOptions ImageEncoder::resolve(const DeviceSpec& target, const ModelConfig& model,
                                          ImageEncoderOptions options) {
    constexpr std::int64_t mostTokens = 1 << 24;
    require(target.rank.isAlone(), "an image model runs on one device, and cannot be split over {} ranks",
            target.rank.count);
    const std::optional<ImageEncoderSpec>& encoder = model.spec().imageEncoder;
    require(encoder.has_value(), "expected a model that takes images, found a {} model", model.modelType);
    require(encoder->embed || !encoder->labels.names.empty(), "this {} model has neither labels nor embeddings",
            model.modelType);
    const int batch = options.batch.value_or(target.type == DeviceType::Cpu ? 4 : 64);
    require(batch > 0 && batch * encoder->tokens <= mostTokens,
            "expected a batch of one image or more, with up to {} tokens in all; found {} of {} tokens", mostTokens,
            batch, encoder->tokens);
    options.quantization = detail::resolveQuantization(model, options.type, options.quantization);
    options.type = detail::resolveType(model, options.type, options.quantization);
    options.batch = batch;
    return options;
}

}  // namespace keel
