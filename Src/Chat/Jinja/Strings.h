/// What Python's strings can do. Every byte keeps its origin.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "Chat/Jinja/Characters.h"
#include "Chat/Jinja/Value.h"

namespace keel::jinja {

inline constexpr std::size_t nowhere = std::string_view::npos;

/// The offset of the first or last `part`, or nowhere.
std::size_t findFirst(std::string_view text, std::string_view part, std::size_t from = 0);
std::size_t findLast(std::string_view text, std::string_view part);

enum class Side : std::uint8_t { Left, Right, Both };

/// Without `characters`, it strips white space.
Text strip(const Text& text, Side side, const Text* characters = nullptr);
/// Cuts at most `most` times, unless that is negative, starting from one side. Without a separator, it cuts at white
/// space.
Values split(const Text& text, const Text* separator, std::int64_t most = -1, Side from = Side::Left);
Values splitLines(const Text& text, bool keepEnds = false);
Values charactersOf(const Text& text);
/// The items must be strings.
Text join(const Values& items, const Text& separator);
Text replace(const Text& text, const Text& old, const Text& replacement, std::int64_t most = -1);
Text repeat(const Text& text, std::int64_t times);
/// Adds `fill` on a side until there are `width` characters.
Text pad(const Text& text, std::int64_t width, Side side, const Text& fill = Text{" "});

/// Puts `spell(code)` in place of each character for which that is not empty.
template <class Spell>
Text escape(const Text& text, Spell spell) {
    Text escaped;
    std::size_t copied = 0;
    forEachCharacter(text.view(), [&](char32_t code, std::size_t offset, std::size_t length) {
        const std::string spelling = spell(code);
        if (spelling.empty()) return;
        Budget::spend(4);
        escaped += text.substr(copied, offset - copied);
        escaped.append(spelling, text.origins()[offset]);
        copied = offset + length;
    });
    return escaped + text.substr(copied);
}

}  // namespace keel::jinja
