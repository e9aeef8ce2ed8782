#include "Chat/Grammar/Regex.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "Common/Require.h"
#include "Formats/Support/Utf8.h"

namespace keel::chat {
namespace {

/// The parts that are of the same kind give their own parts instead.
Regex joined(Regex::Kind kind, std::vector<Regex> parts) {
    Regex result{.kind = kind};
    for (Regex& part : parts) {
        if (part.kind == kind) {
            std::ranges::move(part.parts, std::back_inserter(result.parts));
        } else {
            result.parts.push_back(std::move(part));
        }
    }
    if (result.parts.size() == 1) return std::move(result.parts.front());
    return result;
}

std::int64_t capped(std::int64_t count) {
    return std::min(count, unbounded);
}

}  // namespace

Regex Regex::character(CharacterSet characters) {
    if (characters.empty()) return choice({});
    return {.kind = Kind::Character, .characters = std::move(characters)};
}

Regex Regex::literal(std::string_view text) {
    std::vector<Regex> parts;
    while (!text.empty()) {
        const formats::Utf8Character first = formats::firstCharacter(text);
        parts.push_back(character(CharacterSet::between(first.code, first.code)));
        text.remove_prefix(first.length);
    }
    return sequence(std::move(parts));
}

Regex Regex::sequence(std::vector<Regex> parts) {
    if (std::ranges::any_of(parts, &Regex::matchesNothing)) return choice({});
    return joined(Kind::Sequence, std::move(parts));
}

Regex Regex::choice(std::vector<Regex> parts) {
    return joined(Kind::Choice, std::move(parts));
}

Regex Regex::repeat(Regex part, Count count) {
    if (count.least > count.most || (part.matchesNothing() && count.least > 0)) return choice({});
    if (count.most == 0 || part.matchesNothing()) return {};
    if (count.least == 1 && count.most == 1) return part;
    Regex result{.kind = Kind::Repeat, .count = count};
    result.parts.push_back(std::move(part));
    return result;
}

Count Regex::length() const {
    if (kind == Kind::Character) return {1, 1};
    Count total{kind == Kind::Choice ? unbounded : 0, 0};
    for (const Regex& part : parts) {
        const auto [least, most] = part.length();
        switch (kind) {
            case Kind::Choice: total = {std::min(total.least, least), std::max(total.most, most)}; break;
            case Kind::Repeat: total = {capped(least * count.least), capped(most * count.most)}; break;
            default: total = {capped(total.least + least), capped(total.most + most)}; break;
        }
    }
    return total;
}

Regex Regex::withLength(Count allowed) const {
    const Count own = length();
    if (own.least >= allowed.least && own.most <= allowed.most) return *this;
    if (own.least > allowed.most || own.most < allowed.least) return choice({});

    std::vector<Regex> narrowed = kind == Kind::Repeat ? std::vector{*this} : parts;
    if (kind == Kind::Choice) {
        for (Regex& part : narrowed) part = part.withLength(allowed);
        return choice(std::move(narrowed));
    }

    const auto varies = [](const Regex& part) { return part.length().least != part.length().most; };
    Regex& part = *std::ranges::find_if(narrowed, varies);
    require(std::ranges::count_if(narrowed, varies) == 1 && part.kind == Kind::Repeat &&
                part.parts[0].kind == Kind::Character,
            "minLength and maxLength cannot be ensured for a pattern or format whose length varies in several ways");
    const std::int64_t others = own.least - part.count.least;
    const Count count{std::max(part.count.least, allowed.least - others),
                      std::min(part.count.most, allowed.most == unbounded ? unbounded : allowed.most - others)};
    part = repeat(part.parts[0], count);
    return sequence(std::move(narrowed));
}

Regex Regex::withCharacters(const std::function<Regex(const CharacterSet&)>& replace) const {
    if (kind == Kind::Character) return replace(characters);
    if (kind == Kind::Repeat) return repeat(parts[0].withCharacters(replace), count);
    std::vector<Regex> replaced;
    for (const Regex& part : parts) replaced.push_back(part.withCharacters(replace));
    return kind == Kind::Choice ? choice(std::move(replaced)) : sequence(std::move(replaced));
}

}  // namespace keel::chat
