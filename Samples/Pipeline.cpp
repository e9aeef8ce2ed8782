// From JPEG and PNG files in class folders to a network's outputs, with the pixels on the GPU if there is one.

#include <array>
#include <cstdint>
#include <exception>
#include <iostream>

import Keel;

using namespace keel;

int main(int argc, char** argv) try {
    const char* const folder = argc > 1 ? argv[1] : "Tests/Data/Dali/file_reader/data";
    constexpr int batchSize = 2;
    const auto context = makeBestContext();
    const bool onGpu = context->getDeviceId().type == DeviceType::Cuda;

    Graph layers{context->getSpec()};
    const Value pixels = layers.input("pixels", DType::F32, {batchSize, 3 * 28 * 28});
    layers.output("probabilities", softmax(linear(pixels, "fc", {.features = 10})));
    Network network{*context, Plan{layers}, RandomWeights{}};

    PipelineGraph graph;
    const auto [files, labels] = graph.add<2>("readers__File", {}, {{"file_root", folder}});
    Edge images = graph.add("decoders__Image", {files}, {{"device", onGpu ? "mixed" : "cpu"}});
    images = graph.add("Resize", {images}, {{"resize_shorter", 32}});
    images = graph.add("CropMirrorNormalize", {images},
                       {{"crop", {28, 28}}, {"mean", 128}, {"std", 64}, {"mirror", graph.add("random__CoinFlip")}});
    graph.types.push_back(networkStage("Classifier", network, {"pixels"}, {"probabilities"}));
    graph.output(graph.add("Classifier", {images}));
    graph.output(labels);

    Pipeline pipeline{graph, {.batchSize = batchSize, .deviceBytesCap = 1 << 30}};
    pipeline.prefetch();
    for (int batch = 0; batch < 3; ++batch) {
        const PipelineOutputs outputs = pipeline.next();
        pipeline.run();  // Keeps the queue full.
        std::array<std::array<float, 10>, batchSize> probabilities{};
        outputs.copy(0, probabilities.data());
        for (int i = 0; i < batchSize; ++i) {
            std::cout << outputs.origin(0, i) << ": label " << *outputs[1][i].as<std::int32_t>()
                      << ", class 0 has probability " << probabilities[i][0] << '\n';
        }
    }
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
