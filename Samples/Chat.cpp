// A chat of two turns, and an answer in JSON. Usage: sample-chat [MODEL]

#include <exception>
#include <filesystem>
#include <iostream>
#include <optional>
#include <string>

import Keel;

int main(int argc, char** argv) try {
    const auto folder = keel::findModelFolder(argc > 1 ? argv[1] : "HuggingFaceTB/SmolLM2-135M-Instruct");
    const auto context = keel::makeBestContext();
    keel::Service model{*context, folder};  // Allocates model.footprint(), and nothing afterwards.

    keel::Conversation chat{{"user", "What is the capital of France?"}};
    keel::ReplyStream stream = model.submit({chat});
    while (const auto part = stream.next()) std::cout << part->text << std::flush;

    chat.add(stream.wait().toMessage());
    chat.add({"user", "And of Italy? Answer in JSON."});
    const std::string schema = R"({"properties": {"capital": {"type": "string"}}, "required": ["capital"],
                                   "type": "object", "additionalProperties": false})";
    const keel::Reply reply = model.ask({.prompt = chat,
                                         .maxTokens = 100,
                                         .decoding = {.temperature = 0},
                                         .format = keel::OutputFormat::jsonSchema(schema)});
    std::cout << '\n' << reply.text << '\n';
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
