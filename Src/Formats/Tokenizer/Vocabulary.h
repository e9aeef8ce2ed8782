#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "Formats/JsonValue.h"

namespace keel::formats {

using TokenId = std::int32_t;

TokenId readTokenId(const JsonValue& id);

/// In bytes. SentencePiece trains pieces of up to 512 characters, and the work at each character grows with this.
inline constexpr std::size_t longestPiece = 2048;

/// The bulk of a model, as a tokenizer.json has it under "vocab" and "merges". Only BPE has merges.
struct ModelTables {
    JsonValue vocabulary;
    JsonValue merges;
    bool hasExactScores = false;  ///< Unigram's scores reach the tokenizers library as numbers, and not as JSON.

    static ModelTables of(const JsonValue& model) { return {model["vocab"], model["merges"]}; }
};

/// The tokens that a model knows, as its file spells them.
class Vocabulary {
public:
    /// From an object that maps each token to an id of its own.
    explicit Vocabulary(const JsonValue& ids);
    /// From tokens in the order of their ids, which have less than 4 GiB in all. Of equal ones, find() gives the last.
    explicit Vocabulary(std::span<const std::string_view> tokens);

    std::optional<TokenId> find(std::string_view token) const noexcept;
    std::optional<std::string_view> token(TokenId id) const noexcept;
    std::size_t size() const noexcept { return size_; }
    /// One more than the largest id. Ids below it may be unused.
    TokenId idLimit() const noexcept { return static_cast<TokenId>(extents_.size()); }

private:
    static constexpr std::uint32_t unused = UINT32_MAX;

    struct Extent {
        std::uint32_t offset = unused;
        std::uint32_t length = 0;
    };
    struct Slot {
        std::uint32_t hash = 0;  ///< The half that did not choose the slot. It spares most misses a look at the text.
        TokenId id = -1;
    };

    void insert(std::string_view token, TokenId id);
    /// The token's own, or else the empty one that it would take.
    std::size_t slotOf(std::string_view token, std::uint64_t hash) const noexcept;

    std::string text_;             ///< Every token, end to end.
    std::vector<Extent> extents_;  ///< By id.
    std::vector<Slot> slots_;      ///< Open addressing, a power of two in size.
    std::size_t size_ = 0;
};

/// The id of the token for each byte, or -1. There are none unless the model's settings ask for "byte_fallback".
std::array<TokenId, 256> findByteTokens(const Vocabulary& vocabulary, const JsonValue& settings);

}  // namespace keel::formats
