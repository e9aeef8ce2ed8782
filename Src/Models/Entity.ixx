module;

#include <cstdint>
#include <string>
#include <string_view>

export module Keel.Models:Entity;

import Keel.Formats;

export namespace keel {

/// A part of a text, counted both ways.
struct TextPlace {
    TextRange bytes;
    TextRange characters;  ///< Unicode code points, as Python and transformers count.

    bool operator==(const TextPlace&) const = default;
};

/// How the labels of tokens become entities, as in the token-classification pipeline of transformers.
enum class Aggregation : std::uint8_t {
    Simple,   ///< Neighbouring tokens of one type join, unless a label starts with "B-".
    First,    ///< The same for words, each of which has the label of its first token,
    Average,  ///< or that of its tokens' mean probabilities,
    Max,      ///< or that of its surest token.
    None,     ///< Each token is an entity, under its whole label.
};

/// From "simple", "first", "average", "max" or "none". Any other name throws std::invalid_argument.
Aggregation aggregationNamed(std::string_view name);

/// Something that a token classifier found in a text.
struct Entity {
    std::string label;  ///< Such as "PER", from the labels "B-PER" and "I-PER".
    float score = 0;    ///< The mean probability of its tokens' or its words' labels.
    TextPlace place;

    /// Its part of the text in which it was found.
    std::string_view in(std::string_view text) const {
        return text.substr(place.bytes.begin, place.bytes.end - place.bytes.begin);
    }
};

}  // namespace keel
