#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>

#include "Support/Files.h"

namespace keel::test {

/// The expected values in these files are transformers', from Scripts/Fixtures/make_chats.py.
inline std::string readChatFile(const std::string& name) {
    return readFile(sourcePath("Tests/Data/Chat") / name);
}

inline nlohmann::json readChatCases(const std::string& name) {
    nlohmann::json cases = nlohmann::json::parse(readChatFile(name));
    if (cases.empty()) throw std::runtime_error{name + " has no cases"};
    return cases;
}

/// Has the tokenizer that the expected values were made with, and no template.
struct ChatFolder : TemporaryFolder {
    ChatFolder() {
        writeFile(*this / "tokenizer.json", readFile(sourcePath("Tests/Data/Tokenizers/qwen2/tokenizer.json")));
        writeFile(*this / "tokenizer_config.json", readChatFile("tokenizer_config.json"));
    }
};

inline std::string repeated(const std::string& text, int times) {
    std::string all;
    for (int i = 0; i < times; ++i) all += text;
    return all;
}

}  // namespace keel::test
