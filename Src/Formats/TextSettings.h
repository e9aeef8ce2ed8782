#pragma once

#include <filesystem>

namespace keel::formats {

/// How transformers drives a folder's tokenizer, beyond what tokenizer.json says.
struct TextSettings {
    bool matchesSpecialTokens = true;
    bool sendsSegments = true;
    bool truncatesStart = false;

    /// From tokenizer_config.json, which may be absent. Fails if that contradicts tokenizer.json.
    static TextSettings read(const std::filesystem::path& folder);
};

}  // namespace keel::formats
