// A small network, built, measured, reserved and run. Usage: sample-classifier [FILE TO SAVE ITS WEIGHTS IN]

#include <exception>
#include <filesystem>
#include <iostream>
#include <vector>

import Keel;

using namespace keel;

Graph classifier(const DeviceSpec& target, int rows) {
    Graph graph{target};
    Value x = graph.input("pixels", DType::F32, {rows, 784});
    x = linear(x, "fc1", {.features = 256, .activation = Activation::Relu});
    graph.output("probabilities", softmax(linear(x, "fc2", {.features = 10})));
    return graph;
}

int main(int argc, char** argv) try {
    const Plan elsewhere{classifier(DeviceSpec::named("h100"), 64)};  // Needs no GPU.
    std::cout << "on an H100 it would take " << elsewhere.footprint().total() << " bytes\n";

    const auto context = makeBestContext();
    const Plan plan{classifier(context->getSpec(), 64)};
    context->reserveScratch(plan.footprint().scratch);
    Network network{*context, plan, RandomWeights{}};  // Or SafeTensors{"classifier.safetensors"}.

    network.write("pixels", std::vector<float>(64 * 784, 0.5F));
    network.run();  // Allocates nothing, waits for nothing.
    std::cout << "class 0 has probability " << network.read<float>("probabilities").front() << '\n';
    std::cout << "planned " << plan.footprint().total() << " bytes, allocated " << context->getMemoryUse().deviceBytes
              << '\n';

    if (argc > 1) SafeTensors::write(argv[1], *network.storedWeights());
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
