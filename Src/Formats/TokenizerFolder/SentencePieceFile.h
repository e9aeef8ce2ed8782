#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace keel::formats {

/// A tokenizer.model of SentencePiece's BPE or Unigram. All its text is valid UTF-8.
struct SentencePieceFile {
    struct Piece {
        enum class Kind : std::uint8_t { Normal, Control, UserDefined, Other };

        std::string text;
        float score = 0;
        Kind kind = Kind::Normal;
    };

    /// Fails, saying what the file is, on another algorithm or format.
    static SentencePieceFile read(const std::filesystem::path& path);

    std::filesystem::path path;
    std::vector<Piece> pieces;  ///< By id.
    std::optional<std::string> unknown;
    std::optional<std::string> start;
    std::optional<std::string> end;
    std::int32_t unknownId = 0;
    std::optional<std::string> characterMap;  ///< Its table of replacements, in base64 as a tokenizer.json has it.
    bool isUnigram = false;
    bool fallsBackOnBytes = false;
    bool addsPrefix = true;
    bool collapsesSpaces = true;
    bool marksSpaces = true;
};

}  // namespace keel::formats
