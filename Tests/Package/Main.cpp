// Runs a network and generates text, with iostreams and std::format beside the import. Usage: outside MODEL PROMPT

#include <exception>
#include <filesystem>
#include <format>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

import Keel;

void fillRamp(const keel::KernelContext& context, const keel::TensorView& tensor);

namespace {

void writeRamp(keel::Network& network) {
#ifdef OUTSIDE_KERNEL
    keel::DynamicScratchpad scratchpad{network.context()};
    if (const auto kernel = network.context().getKernelContext(scratchpad); kernel.onGpu()) {
        return fillRamp(kernel, network.view("x"));
    }
#endif
    network.write("x", std::vector{0.0F, 1.0F});
}

void runNetwork(keel::IExecutionContext& context) {
    keel::Graph graph{context.getSpec()};
    graph.output("y", softmax(graph.input("x", keel::DType::F32, {1, 2})));
    const keel::Plan plan{graph};
    context.reserveScratch(plan.footprint().scratch);
    keel::Network network{context, plan};

    writeRamp(network);
    network.run();
    const auto y = network.read<float>("y");
    std::cout << std::format("softmax {} {:.4f} {:.4f}\n", toString(network.view("y").shape), y[0], y[1]);
}

void generate(keel::IExecutionContext& context, const std::filesystem::path& folder, const std::string& prompt) {
    const keel::Tokenizer tokenizer{folder};
    keel::Generator generator{context, folder};
    const auto completion = generator.generate({.prompt = tokenizer.encode(prompt), .maxTokens = 6});
    std::cout << tokenizer.decode(completion.ids) << '\n';
}

}  // namespace

int main(int argc, char** argv) try {
    if (argc != 3) throw std::invalid_argument("usage: outside MODEL PROMPT");
    runNetwork(*keel::makeBestContext());
    generate(*keel::makeBestContext(), argv[1], argv[2]);
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
