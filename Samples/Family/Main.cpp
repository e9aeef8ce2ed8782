// Runs a model family of the application's own. Usage: sample-family [MODEL]

#include <exception>
#include <filesystem>
#include <iostream>
#include <vector>

import Keel;
import Opt;

int main(int argc, char** argv) try {
    const auto folder = keel::findModelFolder(argc > 1 ? argv[1] : "Tests/Data/Models/opt");
    std::vector<keel::ModelFamily> families = keel::builtInFamilies();
    families.push_back(optFamily());
    const auto model = keel::ModelConfig::read(folder, families);

    const auto card = keel::DeviceSpec::named("h100");
    const keel::Footprint bytes = keel::Generator::footprint(card, model, {.quantization = keel::Quantization::Int4});
    std::cout << "in four bits, the weights take " << keel::formatBytes(bytes.weights) << '\n';

    const auto context = keel::makeBestContext();
    keel::Generator generator{*context, model, keel::SafeTensors{folder}};
    for (const int id : generator.generate({.prompt = {66, 50, 73, 42}, .maxTokens = 8}).ids) std::cout << id << ' ';
    std::cout << '\n';
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
