#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "../Compute/LayerOptions.h"

namespace keel {

/// A linear layer that sentence-transformers applies after pooling.
struct DenseModule {
    std::filesystem::path folder;  ///< Its weights are there.
    std::int64_t features = 0;
    bool bias = true;
    Activation activation = Activation::Tanh;
    bool residual = false;         ///< Adds its input, through a layer of its own if that has another width.
    bool unitLengthInput = false;  ///< Whether a Normalize module comes just before it.
};

/// How an encoder makes one vector of a text, as sentence-transformers describes it.
struct SentenceConfig {
    std::vector<Pooling> poolings{Pooling::Mean};  ///< Their results lie side by side.
    bool unitLength = false;                       ///< After any dense modules.
    std::optional<std::int64_t> context;           ///< The longest text that it was meant for, if the folder says.
    bool lowercase = false;
    std::string prompt;                          ///< Put ahead of every text, unless a call chooses another.
    std::map<std::string, std::string> prompts;  ///< By name.
    bool poolsPrompt = true;
    std::vector<DenseModule> dense;
    std::optional<std::int64_t> dimensions;  ///< Vectors are cut to this many, unless a call chooses otherwise.
};

namespace formats {

/// Overrides the defaults with the files that sentence-transformers and the tokenizer keep, all of which may be absent.
SentenceConfig readSentenceConfig(const std::filesystem::path& folder, SentenceConfig defaults, bool isClassifier);

/// Whether the folder is an embedder of sentence-transformers.
bool hasPoolingModule(const std::filesystem::path& folder);

}  // namespace formats
}  // namespace keel
