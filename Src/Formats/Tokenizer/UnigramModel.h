#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "Formats/JsonValue.h"
#include "Formats/Tokenizer/Pieces.h"
#include "Formats/Tokenizer/PrefixTree.h"
#include "Formats/Tokenizer/Tokens.h"
#include "Formats/Tokenizer/Vocabulary.h"

namespace keel::formats {

/// SentencePiece's Unigram: each token has a log-probability, and a piece is spelt in the likeliest way.
class UnigramModel {
public:
    /// The settings are those in the "model" of a tokenizer.json.
    UnigramModel(const JsonValue& settings, const ModelTables& tables);

    const Vocabulary& vocabulary() const noexcept { return vocabulary_; }
    /// Adds the tokens of each piece. A run of characters that no token has becomes its bytes, or one unknown token.
    /// Throws std::invalid_argument if it needs that token and the model has none.
    void encode(const Pieces& pieces, Tokens& tokens) const;

private:
    static constexpr TokenId none = -1;
    static constexpr double unknownPenalty = 10;  ///< Below the score of the rarest token.

    struct Entries;
    /// The likeliest spelling of a piece up to some byte, by its last token.
    struct Path {
        double score = 0;
        TokenId id = none;
        std::uint32_t length = 0;  ///< Zero until one is found.
    };

    UnigramModel(const JsonValue& settings, const Entries& entries);

    /// Viterbi's algorithm. It leaves a path for each end of a character.
    void findPaths(std::string_view piece, std::vector<Path>& paths) const;
    void addUnknown(std::string_view piece, std::size_t begin, std::size_t end, Tokens& tokens) const;

    Vocabulary vocabulary_;
    std::vector<double> scores_;  ///< By id.
    PrefixTree tree_;
    TokenId unknown_;
    double unknownScore_;
    std::array<TokenId, 256> byteIds_;
};

}  // namespace keel::formats
