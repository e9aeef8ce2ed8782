#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "Formats/JsonValue.h"
#include "Formats/Tokenizer/Pieces.h"
#include "Formats/Tokenizer/Tokens.h"
#include "Formats/Tokenizer/Vocabulary.h"

namespace keel::formats {

/// WordPiece: a word is the longest token that starts it, then the longest that continues it, and so on.
class WordPieceModel {
public:
    /// The settings are those in the "model" of a tokenizer.json.
    WordPieceModel(const JsonValue& settings, const ModelTables& tables);

    const Vocabulary& vocabulary() const noexcept { return vocabulary_; }
    /// Adds the tokens of each piece. One that is too long, or has a part that no token fits, is one unknown token.
    void encode(const Pieces& pieces, Tokens& tokens) const;

private:
    struct Match {
        TokenId id = 0;
        std::size_t length = 0;
    };

    /// The longest token that starts the text and is longer than `least`. Without one, the length is zero.
    Match findLongest(std::string_view text, std::size_t least) const;
    bool spell(std::string_view word, std::string& continuation, Tokens& tokens) const;

    Vocabulary vocabulary_;
    std::string prefix_;  ///< Starts the tokens that continue a word.
    std::size_t maxCharacters_;
    std::size_t longestToken_ = 0;  ///< In bytes.
    TokenId unknown_ = 0;
};

}  // namespace keel::formats
