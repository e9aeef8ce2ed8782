#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "../Compute/LayerOptions.h"

namespace keel {

/// How an encoder makes one vector of a text, as sentence-transformers describes it.
struct SentenceConfig {
    std::vector<Pooling> poolings{Pooling::Mean};  ///< Their results lie side by side.
    bool unitLength = false;
    std::optional<std::int64_t> context;  ///< The longest text that it was meant for, if the folder says.
    bool lowercase = false;
    std::string prompt;  ///< Put ahead of every text.
};

namespace formats {

/// Overrides the defaults with the files that sentence-transformers and the tokenizer keep, all of which may be absent.
SentenceConfig readSentenceConfig(const std::filesystem::path& folder, SentenceConfig defaults, bool isClassifier);

}  // namespace formats
}  // namespace keel
