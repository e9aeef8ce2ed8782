#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "Formats/JsonValue.h"
#include "Formats/Tokenizer/Tokens.h"
#include "Formats/Tokenizer/Vocabulary.h"

namespace keel::formats {

/// The order of special tokens and texts in a model's input, and the segment that each belongs to.
struct Template {
    enum class Kind : std::uint8_t { Special, FirstText, SecondText };
    struct Item {
        Kind kind = Kind::Special;
        std::int32_t segment = 0;
        TokenId id = 0;  ///< Of a special token.
    };

    /// Cuts the texts so that there are at most `limit` ids, and appends each id's segment to `segments` if given.
    /// Throws std::invalid_argument if the special tokens alone are too many.
    std::vector<TokenId> fill(std::span<const TokenId> first, std::span<const TokenId> second, bool withSpecial,
                              std::optional<std::size_t> limit, std::vector<std::int32_t>* segments = nullptr) const;
    std::size_t count(Kind kind) const;
    /// How many items come before the first of this kind.
    std::size_t find(Kind kind) const;

    std::vector<Item> items;
};

/// What goes around one text or a pair: the "post_processor" of a tokenizer.json.
class PostProcessor {
public:
    explicit PostProcessor(const JsonValue& json) { add(json); }

    /// "start A separator B separator"
    static PostProcessor bert(TokenId start, TokenId separator);
    /// "start A separator separator B separator", all in one segment.
    static PostProcessor roberta(TokenId start, TokenId separator);
    /// "A end B end", all in one segment.
    static PostProcessor t5(TokenId end);
    /// "start A end start B end", less any token that is not given.
    static PostProcessor enclosing(std::optional<TokenId> start, std::optional<TokenId> end);

    /// Adds a step that takes the white space at a token's ends out of its place. With `keepsPrefix`, the first token
    /// keeps a single space, which the pre-tokenizer may have added.
    void trimSpaces(bool keepsPrefix) { trims_.push_back(keepsPrefix); }
    /// Takes those steps, for places in this text.
    void trim(std::span<Place> places, std::string_view text) const;

    const Template& single() const noexcept { return single_; }
    /// Throws std::invalid_argument if the file's template for a pair does not hold each text once.
    const Template& pair() const;

private:
    PostProcessor(Template single, Template pair);

    void add(const JsonValue& json);

    Template single_{{{Template::Kind::FirstText, 0}}};
    Template pair_{{{Template::Kind::FirstText, 0}, {Template::Kind::SecondText, 1}}};
    bool hasTemplate_ = false;
    std::vector<bool> trims_;  ///< Whether each keeps the prefix.
};

}  // namespace keel::formats
