#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "Formats/JsonValue.h"
#include "Formats/Tokenizer/Pieces.h"
#include "Formats/Tokenizer/Tokens.h"
#include "Formats/Tokenizer/Vocabulary.h"

namespace keel::formats {

/// Byte-pair encoding (BPE): a piece starts as its characters, and neighbours merge in the order they were learnt.
class BytePairModel {
public:
    /// The settings are those in the "model" of a tokenizer.json.
    BytePairModel(const JsonValue& settings, const ModelTables& tables);

    const Vocabulary& vocabulary() const noexcept { return vocabulary_; }
    /// Adds the tokens of each piece. A piece of n characters takes time n log n.
    void encode(const Pieces& pieces, Tokens& tokens) const;

private:
    static constexpr TokenId none = -1;

    struct Merge {
        TokenId left = none;
        TokenId right = none;
        TokenId merged = none;
        std::uint32_t rank = 0;
    };
    class Word;

    void readMerges(const JsonValue& list);
    /// Where this pair is in merges_, or else the empty slot it would take.
    std::size_t slotOf(TokenId left, TokenId right) const noexcept;
    /// Where these neighbouring characters are in joinable_.
    std::size_t bitOf(char32_t left, char32_t right) const noexcept;

    Vocabulary vocabulary_;
    std::vector<TokenId> characterIds_;  ///< By code point.
    std::vector<Merge> merges_;          ///< Open addressing, a power of two in size: encoding is mostly look-ups here.
    /// Set for the characters that meet in some merge, and by chance for a few others. Between the rest a piece can be
    /// cut, which breaks a whole document into about its words.
    std::vector<bool> joinable_;
    std::array<TokenId, 256> byteIds_;  ///< The tokens that spell a character outside the vocabulary, if any.
    TokenId unknown_ = none;            ///< Without one, a character outside the vocabulary is dropped.
    bool fusesUnknown_;
    bool prefersWholePieces_;
};

}  // namespace keel::formats
