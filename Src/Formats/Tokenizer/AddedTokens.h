#pragma once

#include <bitset>
#include <cstddef>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "Formats/JsonValue.h"
#include "Formats/Tokenizer/Normalizer.h"
#include "Formats/Tokenizer/Vocabulary.h"

namespace keel::formats {

/// A token that is cut out of the text whole, before the model sees the rest.
struct AddedToken {
    std::string content;  ///< As the file has it.
    std::string text;
    TokenId id = 0;
    bool special = false;
    bool normalized = false;  ///< It is looked for after normalizing, and its text is normalized too.
    bool singleWord = false;  ///< It does not count next to a letter or digit.
    bool stripsLeft = false;  ///< It swallows the white space before it.
    bool stripsRight = false;
};

std::vector<AddedToken> readAddedTokens(const JsonValue& list, const Vocabulary& vocabulary,
                                        const Normalizer& normalize);

/// Finds added tokens in text: the leftmost first, and there the longest.
class AddedTokenFinder {
public:
    /// Looks for those of the tokens that are, or are not, normalized.
    AddedTokenFinder(const std::vector<AddedToken>& tokens, bool normalized);

    /// Goes through the text in order, appending each token's id and passing on each stretch between them.
    void split(std::string_view text, bool matchSpecial, std::vector<TokenId>& ids,
               const std::function<void(std::string_view)>& between) const;

private:
    const AddedToken* longestAtStart(std::string_view text) const;

    std::vector<AddedToken> tokens_;  ///< Sorted by text.
    std::bitset<256> firstBytes_;
};

}  // namespace keel::formats
