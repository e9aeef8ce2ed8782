// Speculative decoding, from n-grams or from a draft model. Usage: sample-speculate [MODEL [DRAFT]]

#include <exception>
#include <filesystem>
#include <iostream>
#include <optional>
#include <string>
#include <vector>

import Keel;

int main(int argc, char** argv) try {
    const auto folder = keel::findModelFolder(argc > 1 ? argv[1] : "Models/keel-tiny");
    const auto context = keel::makeBestContext();
    keel::GeneratorOptions options{.speculativeTokens = 7};
    if (argc > 2) options.draft.emplace(keel::findModelFolder(argv[2]));
    keel::Generator generator{*context, folder, options};

    const keel::Tokenizer tokenizer{folder};
    const keel::Completion completion =
        generator.generate({.prompt = tokenizer.encode("It was a fine morning, and"), .maxTokens = 64});
    std::cout << tokenizer.decode(completion.ids, {.continues = true}) << '\n'
              << completion.acceptedTokens << " of " << completion.draftedTokens << " guesses were right\n";
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
