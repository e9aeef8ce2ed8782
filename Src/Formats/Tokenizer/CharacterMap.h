#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "Formats/JsonValue.h"
#include "Formats/Tokenizer/Traced.h"

namespace keel::formats {

/// SentencePiece's table of replacements, such as nmt_nfkc: the "Precompiled" normalizer. It is applied as the
/// tokenizers library applies it, which is not quite as SentencePiece does.
class CharacterMap {
public:
    /// It bounds how much a text can grow. The longest in nmt_nfkc has 33 bytes.
    static constexpr std::size_t longestReplacement = 255;

    /// From base64 of the size of a double-array trie, the trie, and the replacements with a NUL after each.
    explicit CharacterMap(const JsonValue& encoded);

    TracedText operator()(TracedView source) const;

private:
    void check(const JsonValue& encoded) const;
    /// For the shortest start of the text that has one.
    std::optional<std::string_view> findReplacement(std::string_view text) const noexcept;
    /// How many bytes at the start are ASCII that stays as it is, whatever follows.
    std::size_t unchangedLength(std::string_view text) const noexcept;

    std::vector<std::uint32_t> trie_;
    std::string replacements_;
    std::array<bool, 256> isKeptAscii_{};
};

}  // namespace keel::formats
