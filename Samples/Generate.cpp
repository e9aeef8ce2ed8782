// Text generation. Usage: sample-generate [MODEL]

#include <exception>
#include <filesystem>
#include <iostream>

import Keel;

int main(int argc, char** argv) try {
    const auto folder = keel::findModelFolder(argc > 1 ? argv[1] : "Models/keel-tiny");
    const auto context = keel::makeBestContext();
    const keel::Tokenizer tokenizer{folder};
    keel::Generator generator{*context, folder};  // Allocates generator.footprint(), and nothing afterwards.

    keel::StreamingDecoder decoder{tokenizer, {.continues = true}};
    const keel::Request request{.prompt = tokenizer.encode("It was a fine morning, and"),
                                .maxTokens = 48,
                                .sampling = {.temperature = 0.8F, .topK = 40}};
    generator.generate(request, [&](int id) { return static_cast<bool>(std::cout << decoder.push(id) << std::flush); });
    std::cout << decoder.finish() << '\n';
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
