#pragma once

#include <bitset>
#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "Formats/JsonValue.h"
#include "Formats/Tokenizer/Normalizer.h"
#include "Formats/Tokenizer/Tokens.h"
#include "Formats/Tokenizer/Vocabulary.h"

namespace keel::formats {

/// A token that is cut out of the text whole, before the model sees the rest.
struct AddedToken {
    std::string content;  ///< As the file has it.
    std::string text{};   ///< What to look for.
    TokenId id = 0;
    bool special = false;
    bool normalized = false;  ///< It is looked for after normalizing, and its text is normalized too.
    bool singleWord = false;  ///< It does not count next to a letter or digit.
    bool stripsLeft = false;  ///< It swallows the white space before it.
    bool stripsRight = false;
};

/// From a string, or an object that also has the flags. With `special`, it is so whatever the object says.
AddedToken readAddedToken(const JsonValue& json, bool special = false);

/// Gathers added tokens, and numbers them as the tokenizers library does.
class AddedTokenList {
public:
    /// From the "added_tokens" of a tokenizer.json, which may be missing.
    AddedTokenList(const JsonValue& list, const Vocabulary& vocabulary);

    /// Gives the token the vocabulary's id, or else the next free one. A token that is added again takes the new
    /// flags, but stays special if it was.
    void add(AddedToken token, const Vocabulary& vocabulary);
    std::optional<TokenId> find(std::string_view content) const;
    TokenId nextFree() const noexcept { return nextFree_; }
    /// With the text of each filled in.
    std::vector<AddedToken> tokens(const Normalizer& normalize) const;

private:
    std::map<std::string, AddedToken, std::less<>> byContent_;
    TokenId nextFree_;
};

/// Finds added tokens in text: the leftmost first, and there the longest.
class AddedTokenFinder {
public:
    /// Looks for those of the tokens that are, or are not, normalized.
    AddedTokenFinder(const std::vector<AddedToken>& tokens, bool normalized);

    /// Says whether a part of the text that spells a special token counts as that token.
    using SpecialTest = std::function<bool(std::string_view part)>;

    /// Goes through the text in order, adding each token as a word and passing on each stretch between them.
    void split(TracedView source, const SpecialTest& counts, Tokens& tokens,
               const std::function<void(TracedView)>& between) const;

private:
    const AddedToken* longestAtStart(std::string_view text) const;

    std::vector<AddedToken> tokens_;  ///< Sorted by text.
    std::bitset<256> firstBytes_;
};

}  // namespace keel::formats
