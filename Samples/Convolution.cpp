// A small residual network for images of 32 x 32. Usage: sample-convolution [WEIGHTS THAT PYTORCH SAVED, AS
// SAFETENSORS]

#include <cstdint>
#include <exception>
#include <iostream>
#include <string>
#include <vector>

import Keel;

using namespace keel;

constexpr Activation relu = Activation::Relu;

/// In PyTorch, `name`.conv is a Conv2d with no bias, and `name`.norm is a BatchNorm2d.
Value layer(const Value& x, const std::string& name, ConvolutionOptions options) {
    options.size = 3;
    options.padding = 1;
    options.bias = false;
    options.batchNorm = BatchNorm{name + ".norm"};
    return convolution(x, name + ".conv", options);
}

Graph convolutional(const DeviceSpec& target, int images) {
    Graph graph{target};
    Value x = graph.input("pixels", DType::F32, {images, 3, 32, 32});
    x = maxPool(layer(x, "stem", {.features = 32, .activation = relu, .channelsFirst = true}));
    const Value inner = layer(x, "first", {.features = 32, .activation = relu});
    x = layer(inner, "second", {.features = 32, .residual = x, .activation = relu});
    x = layer(x, "down", {.features = 64, .stride = 2, .activation = relu});
    graph.output("labels", argMax(linear(globalPool(x), "head", {.features = 10})));
    return graph;
}

int main(int argc, char** argv) try {
    const auto context = makeBestContext();
    const Plan plan{convolutional(context->getSpec(), 8)};
    Network network{*context, plan, argc > 1 ? Weights{SafeTensors{argv[1]}} : RandomWeights{}};

    network.write("pixels", std::vector<float>(8 * 3 * 32 * 32, 0.5F));
    network.run();
    std::cout << "the first image has label " << network.read<std::int32_t>("labels").front() << '\n';
    std::cout << "planned " << plan.footprint().total() << " bytes, allocated " << context->getMemoryUse().deviceBytes
              << '\n';
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
