// Teaches a model a few answers with a LoRA, and asks for one. Usage: sample-fine-tune [MODEL]

#include <exception>
#include <filesystem>
#include <fstream>
#include <functional>
#include <iostream>
#include <memory>
#include <random>
#include <string>
#include <vector>

import Keel;

int main(int argc, char** argv) try {
    const auto model = keel::findModelFolder(argc > 1 ? argv[1] : "Models/keel-tiny");
    const auto folder = std::filesystem::temp_directory_path() / ("keel-" + std::to_string(std::random_device{}()));
    const auto data = folder / "data.jsonl";
    const auto output = folder / "tuned";
    create_directory(folder);
    std::ofstream{data} << R"({"prompt": "The left side is", "completion": " port"})" << '\n'
                        << R"({"prompt": "The right side is", "completion": " starboard"})" << '\n';

    const auto context = keel::makeBestContext();
    keel::FineTuner tuner{*context, model, data, output, {.model = {.loraRank = 8}, .steps = 40, .learningRate = 5e-3}};
    while (!tuner.isDone()) std::cout << "loss " << tuner.step().result.loss << '\n';
    tuner.finish();

    const keel::Tokenizer tokenizer{model};
    keel::Generator generator{*context, output, {.context = 32}};
    const auto answer = generator.generate({.prompt = tokenizer.encode("The right side is"), .maxTokens = 8});
    std::cout << "The right side is" << tokenizer.decode(answer.ids, {.continues = true}) << '\n';
    remove_all(folder);
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
