// A batch operator of one's own: alone on three images of different sizes, and then as a plugin in a pipeline.

#include <array>
#include <cstdint>
#include <filesystem>
#include <iostream>
#include <numeric>
#include <span>
#include <vector>

#include "Histogram.h"

import Keel;

namespace {

void runAlone() {
    const auto context = keel::makeBestContext();
    keel::TensorList images{*context};
    images.resize(keel::DType::U8, {{2, 3}, {0, 0}, {30, 41}}, "HW");
    std::vector<std::uint8_t> pixels(images.view().bytes());
    std::iota(pixels.begin(), pixels.end(), 0);
    context->upload(images.data(), std::as_bytes(std::span{pixels}));

    Histogram histogram{4};
    std::vector<keel::TensorList> outputs;
    keel::runBatch(*context, histogram, std::array{images.view()}, outputs);

    for (std::size_t sample = 0; sample < images.size(); ++sample) {
        std::array<int, 4> counts{};
        context->download(std::as_writable_bytes(std::span{counts}), outputs[0][sample].data);
        std::cout << toString(images[sample].shape) << ':';
        for (const int count : counts) std::cout << ' ' << count;
        std::cout << '\n';
    }
}

void runInPipeline(const char* folder) {
    keel::PipelineGraph graph;
    const auto [files, labels] = graph.add<2>("readers__File", {}, {{"file_root", folder}});
    keel::Edge images = graph.add("decoders__Image", {files}, {{"adjust_orientation", true}});
    images = graph.add("PillowResize", {images}, {{"resize_shorter", 256}, {"resample", 2}});
    images = graph.add("Crop", {images}, {{"crop", {224, 224}}, {"rounding", "floor"}});
    graph.types = keel::loadPlugin(HISTOGRAM_PLUGIN);  // The path of libhistogram-plugin.so
    graph.output(graph.add("Histogram", {images}, {{"bins", 2}}));

    keel::Pipeline pipeline{graph, {}};
    pipeline.run();
    std::array<int, 2> counts{};
    pipeline.next().copy(0, counts.data());
    std::cout << counts[0] << " of " << counts[0] + counts[1] << " values are even\n";
}

}  // namespace

int main() try {
    runAlone();
    runInPipeline("Tests/Data/Dali/file_reader/data");
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
