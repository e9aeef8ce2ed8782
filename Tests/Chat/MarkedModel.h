#pragma once

#include <cstddef>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "Support/Files.h"

namespace keel::test {

/// The tiny model, whose last few tokens have become these special ones. Its folder lists none as a stop token.
struct MarkedModel : TemporaryFolder {
    explicit MarkedModel(const std::vector<std::string>& markers) : TemporaryFolder(sourcePath("Models/keel-tiny")) {
        nlohmann::json file = nlohmann::json::parse(readFile(*this / "tokenizer.json"));
        nlohmann::json& vocabulary = file["model"]["vocab"];
        nlohmann::json& merges = file["model"]["merges"];
        for (const std::string& marker : markers) {
            vocabulary.erase(merges.back()[0].get<std::string>() + merges.back()[1].get<std::string>());
            merges.erase(merges.size() - 1);
            nlohmann::json token = file["added_tokens"][0];
            token["content"] = marker;
            file["added_tokens"].push_back(token);
        }
        for (std::size_t index = 1; index <= markers.size(); ++index)
            file["added_tokens"][index]["id"] = vocabulary.size() + index - 1;
        writeFile(*this / "tokenizer.json", file.dump());
    }
};

inline MarkedModel harmonyModel() {
    return MarkedModel{
        {"<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"}};
}

inline std::string harmonyTemplate() {
    return readFile(sourcePath("Tests/Data/Chat/harmony.jinja"));
}

}  // namespace keel::test
