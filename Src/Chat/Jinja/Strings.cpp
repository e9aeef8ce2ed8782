#include "Chat/Jinja/Strings.h"

#include <string.h>  // For memmem, whose time is linear at worst.

#include <algorithm>

#include "Chat/Jinja/Error.h"

namespace keel::jinja {
namespace {

/// How many bytes on one side are of characters that pass the test.
template <class Test>
std::size_t spanOf(std::string_view text, Side side, Test passes) {
    std::string_view rest = text;
    while (!rest.empty()) {
        Budget::spend();
        const auto character = side == Side::Left ? formats::firstCharacter(rest) : formats::lastCharacter(rest);
        if (!passes(character.code)) break;
        rest = rest.substr(side == Side::Left ? character.length : 0, rest.size() - character.length);
    }
    return text.size() - rest.size();
}

/// Removes some bytes from one side, and returns them.
Text take(Text& text, std::size_t count, Side side) {
    const std::size_t cut = side == Side::Left ? count : text.size() - count;
    const Text left = text.substr(0, cut);
    const Text right = text.substr(cut);
    text = side == Side::Left ? right : left;
    return side == Side::Left ? left : right;
}

Values splitAtSpace(Text rest, std::int64_t most, Side from) {
    Values parts;
    while (!(rest = strip(rest, from)).empty()) {
        const bool isLast = std::ssize(parts) == most;
        const auto isInWord = [](char32_t code) { return !isSpace(code); };
        parts.emplace_back(take(rest, isLast ? rest.size() : spanOf(rest.view(), from, isInWord), from));
    }
    return parts;
}

Values splitAt(Text rest, std::string_view separator, std::int64_t most, Side from) {
    if (separator.empty()) raise("the separator is empty");
    Values parts;
    while (std::ssize(parts) != most) {
        const std::size_t at =
            from == Side::Left ? findFirst(rest.view(), separator) : findLast(rest.view(), separator);
        if (at == nowhere) break;
        parts.emplace_back(take(rest, from == Side::Left ? at : rest.size() - at - separator.size(), from));
        take(rest, separator.size(), from);
    }
    parts.emplace_back(rest);
    return parts;
}

bool endsLine(char32_t code) noexcept {
    return std::u32string_view{U"\n\v\f\r\x1c\x1d\x1e\x85\u2028\u2029"}.find(code) != nowhere;
}

}  // namespace

std::size_t findFirst(std::string_view text, std::string_view part, std::size_t from) {
    if (from > text.size() || part.size() > text.size() - from) return nowhere;
    if (part.empty()) return from;
    const void* const found = memmem(text.data() + from, text.size() - from, part.data(), part.size());
    const std::size_t offset = found != nullptr ? static_cast<const char*>(found) - text.data() : text.size();
    Budget::spend(2 + (offset - from + part.size()) / 16);
    return found != nullptr ? offset : nowhere;
}

std::size_t findLast(std::string_view text, std::string_view part) {
    for (std::size_t end = text.size() + 1; end-- > part.size();) {
        Budget::spendOnBytes(part.size());
        if (text.substr(0, end).ends_with(part)) return end - part.size();
    }
    return nowhere;
}

Text strip(const Text& text, Side side, const Text* characters) {
    if (side == Side::Both) return strip(strip(text, Side::Left, characters), Side::Right, characters);
    const auto isStripped = [&](char32_t code) {
        if (characters == nullptr) return isSpace(code);
        std::string character;
        formats::appendUtf8(character, code);
        return findFirst(characters->view(), character) != nowhere;
    };
    Text rest = text;
    take(rest, spanOf(text.view(), side, isStripped), side);
    return rest;
}

Values split(const Text& text, const Text* separator, std::int64_t most, Side from) {
    Values parts = separator != nullptr ? splitAt(text, separator->view(), most, from) : splitAtSpace(text, most, from);
    if (from == Side::Right) std::ranges::reverse(parts);
    return parts;
}

Values splitLines(const Text& text, bool keepEnds) {
    Values lines;
    std::size_t start = 0;
    forEachCharacter(text.view(), [&](char32_t code, std::size_t offset, std::size_t length) {
        if (offset < start || !endsLine(code)) return;
        const std::size_t next = offset + (text.view().substr(offset).starts_with("\r\n") ? 2 : length);
        lines.emplace_back(text.substr(start, (keepEnds ? next : offset) - start));
        start = next;
    });
    if (start < text.size()) lines.emplace_back(text.substr(start));
    return lines;
}

Values charactersOf(const Text& text) {
    Values characters;
    characters.reserve(countCharacters(text.view()));
    forEachCharacter(text.view(), [&](char32_t, std::size_t offset, std::size_t length) {
        characters.emplace_back(text.substr(offset, length));
    });
    return characters;
}

Text join(const Values& items, const Text& separator) {
    Budget::spend(items.size());
    Text joined;
    for (const Value& item : items) {
        if (&item != items.data()) joined += separator;
        joined += item.text();
    }
    return joined;
}

Text replace(const Text& text, const Text& old, const Text& replacement, std::int64_t most) {
    if (!old.empty()) return join(split(text, &old, most), replacement);
    Text replaced;
    Text rest = text;
    for (std::int64_t count = 0; count != most; ++count) {
        replaced += replacement;
        if (rest.empty()) break;
        replaced += take(rest, offsetOfCharacter(rest.view(), 1), Side::Left);
    }
    return replaced + rest;
}

Text repeat(const Text& text, std::int64_t times) {
    if (times <= 0) return {};
    const Text half = repeat(text, times / 2);
    return times % 2 == 0 ? half + half : half + half + text;
}

Text pad(const Text& text, std::int64_t width, Side side, const Text& fill) {
    if (countCharacters(fill.view()) != 1) raise("the fill must be one character");
    const auto length = static_cast<std::int64_t>(countCharacters(text.view()));
    if (width <= length) return text;
    const std::int64_t room = width - length;
    const std::int64_t left = side == Side::Both ? room / 2 + (room & width & 1) : side == Side::Left ? room : 0;
    return repeat(fill, left) + text + repeat(fill, room - left);
}

}  // namespace keel::jinja
