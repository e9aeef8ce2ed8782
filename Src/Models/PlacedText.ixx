/// From results for each token to places in a text.
module;

#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

module Keel.Models:PlacedText;

import Keel.Formats;
import :Classification;
import :Entity;
import :ModelFamily;

namespace keel {

/// A text, which must outlive this, and its tokens.
class PlacedText {
public:
    /// The tokens are those of the text after a prompt of this many bytes. The prompt's become like the template's.
    PlacedText(std::string_view text, std::vector<PlacedToken> tokens, std::size_t promptBytes);

    std::string_view text() const noexcept { return text_; }
    const std::vector<PlacedToken>& tokens() const noexcept { return tokens_; }
    TextPlace placeOf(std::size_t token) const { return {tokens_[token].range, characters_[token]}; }

private:
    std::string_view text_;
    std::vector<PlacedToken> tokens_;
    std::vector<TextRange> characters_;
};

/// Groups a text's tokens as the pipeline of transformers does.
struct EntityFinder {
    std::vector<Entity> operator()(const PlacedText& text, std::span<const Classification> tokens) const;

    const ClassLabels& labels;
    const Tokenizer& tokenizer;
    bool marksWords;  ///< Whether the tokenizer does, as WordPiece does. Otherwise only a space starts a word.
    Aggregation aggregation;
};

}  // namespace keel
