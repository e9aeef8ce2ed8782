#pragma once

#include <filesystem>

namespace keel::formats {

/// How transformers drives a folder's tokenizer, beyond turning text into ids.
struct TextSettings {
    bool sendsSegments = true;
    bool truncatesStart = false;

    static TextSettings read(const std::filesystem::path& folder);
};

/// Whether the folder's tokenizer spells a token otherwise inside a word, as WordPiece does with "##".
bool marksWords(const std::filesystem::path& folder);

}  // namespace keel::formats
