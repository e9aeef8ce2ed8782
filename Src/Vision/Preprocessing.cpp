#include "Vision/Preprocessing.h"

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "Common/Format.h"
#include "Formats/ImageProcessor.h"
#include "Formats/Support/File.h"

namespace keel::vision {
namespace {

/// Rescaling and normalizing are one step, in the units of the 8-bit pixels.
OperatorArguments normalizeArguments(const formats::ImageProcessor& processor, const ModelInput& model) {
    auto [factor, means, deviations] = processor.normalization(model.channels);
    std::vector<double> black(model.channels);
    for (std::size_t i = 0; i < black.size(); ++i) {
        black[i] = -means[i] / deviations[i];
        means[i] /= factor;
        deviations[i] /= factor;
    }
    return {{"mean", means}, {"std", deviations}, {"fill_values", black}, {"dtype", model.type}};
}

}  // namespace

PipelineGraph readPreprocessing(const std::filesystem::path& folder, const ModelInput& model, bool onGpu) {
    constexpr int rgb = 0;
    constexpr int grey = 2;
    if (model.channels != 1 && model.channels != 3) {
        formats::fail(folder, formatted("the model takes {} channels; image files give 1 or 3", model.channels));
    }
    const formats::ImageProcessor processor{folder, model.processor};
    processor.requireResult({model.height, model.width});

    PipelineGraph graph;
    Edge images = graph.add("decoders__Image", {graph.input(encodedInput)},
                            {{"device", onGpu ? "mixed" : "cpu"},
                             {"output_type", model.channels == 1 ? grey : rgb},
                             {"adjust_orientation", true},
                             {"as_pillow", true}});
    if (processor.size || processor.shortestEdge) {
        OperatorArguments resize{{"resample", processor.resample}};
        if (const auto& size = processor.size) resize["size"] = {(*size)[0], (*size)[1]};
        if (processor.shortestEdge) resize["resize_shorter"] = *processor.shortestEdge;
        if (processor.crop) resize["crop"] = {model.height, model.width};
        images = graph.add("PillowResize", {images}, resize);
    }
    OperatorArguments last = normalizeArguments(processor, model);
    if (processor.crop)
        last.insert({{"crop", {model.height, model.width}}, {"rounding", "floor"}, {"out_of_bounds_policy", "pad"}});
    graph.output(graph.add("CropMirrorNormalize", {images}, last));
    return graph;
}

}  // namespace keel::vision
