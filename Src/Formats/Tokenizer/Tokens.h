#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "Formats/Tokenizer/Traced.h"
#include "Formats/Tokenizer/Vocabulary.h"

namespace keel::formats {

/// Where a token came from.
struct Place {
    Origin origin;
    std::size_t word = 0;
    /// The characters of white space at each end of its spelling, which a post-processor may trim from its origin.
    std::uint32_t leadingSpaces = 0;
    std::uint32_t trailingSpaces = 0;
};

/// The tokens of a text as they are found, word by word. A token of a traced word also gets its place.
class Tokens {
public:
    explicit Tokens(const Vocabulary& vocabulary) noexcept : vocabulary_(vocabulary) {}

    void startWord(TracedView word) noexcept {
        word_ = word;
        firstOfWord_ = ids.size();
        ++words_;
    }
    /// Takes back the tokens of the present word.
    void restartWord();

    /// A token for the word's bytes from `begin` to `end`.
    void add(TokenId id, std::size_t begin, std::size_t end) {
        ids.push_back(id);
        if (word_.origins != nullptr) place(begin, end, vocabulary_.token(id).value_or(""));
    }
    /// The same, for one that is spelt as those bytes are, whatever the vocabulary says.
    void addVerbatim(TokenId id, std::size_t begin, std::size_t end) {
        ids.push_back(id);
        if (word_.origins != nullptr) place(begin, end, word_.text.substr(begin, end - begin));
    }

    std::vector<TokenId> ids;
    std::vector<Place> places;

private:
    void place(std::size_t begin, std::size_t end, std::string_view spelling);

    const Vocabulary& vocabulary_;
    TracedView word_;
    std::size_t firstOfWord_ = 0;
    std::size_t words_ = 0;
};

}  // namespace keel::formats
