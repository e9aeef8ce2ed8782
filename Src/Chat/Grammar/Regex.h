#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <string_view>
#include <vector>

#include "Chat/Grammar/CharacterSet.h"

namespace keel::chat {

inline constexpr std::int64_t unbounded = std::numeric_limits<std::int32_t>::max();

/// How many there may be of something.
struct Count {
    std::int64_t least = 0;
    std::int64_t most = unbounded;
};

/// A regular expression, as a tree. By default it matches only the empty text.
struct Regex {
    enum class Kind : std::uint8_t { Sequence, Choice, Repeat, Character, Start, End };

    /// From ECMAScript's syntax, to match a whole text. What a mask cannot follow is refused by name.
    static Regex parse(std::string_view pattern);
    /// The same, for a JSON Schema's pattern, which need only be found in a text. The match is put at the start,
    /// unless it is anchored only at the end.
    static Regex parseToFind(std::string_view pattern);

    static Regex character(CharacterSet characters);
    static Regex literal(std::string_view text);
    static Regex sequence(std::vector<Regex> parts);
    /// With no parts, it matches nothing.
    static Regex choice(std::vector<Regex> parts);
    static Regex repeat(Regex part, Count count);

    bool matchesNothing() const noexcept { return kind == Kind::Choice && parts.empty(); }
    /// Of the shortest and the longest match, in characters.
    Count length() const;
    /// Keeps the matches of such a length. Refused unless that is all of them, or one repeated character decides it.
    Regex withLength(Count allowed) const;
    Regex withCharacters(const std::function<Regex(const CharacterSet&)>& replace) const;

    Kind kind = Kind::Sequence;
    std::vector<Regex> parts;  ///< A repeat has one. Only the root can match nothing.
    CharacterSet characters;
    Count count;
};

}  // namespace keel::chat
