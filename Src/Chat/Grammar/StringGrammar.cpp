#include "Chat/Grammar/StringGrammar.h"

#include <array>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Format.h"

namespace keel::chat {
namespace {

/// A repeat that is no longer than this is written out, which lets it have escapes.
constexpr std::int64_t longestUncounted = 4;

CharacterSet plainInJson() {
    return ~(CharacterSet::between(0, 0x1F) | CharacterSet::of(U"\"\\"));
}

Regex spellingsInJson(const CharacterSet& characters) {
    if ((~characters).empty()) {
        return Regex::parse(R"([^"\\\x00-\x1f]|\\(["\\/bfnrt]|u([0-9a-cA-CefEF][0-9a-fA-F]|[dD][0-7]|)"
                            R"([dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F])[0-9a-fA-F]{2}))");
    }
    constexpr std::u32string_view meant = U"\"\\\b\f\n\r\t";
    constexpr std::u32string_view written = U"\"\\bfnrt";
    CharacterSet letters;
    for (std::size_t i = 0; i < meant.size(); ++i) {
        if (characters.contains(meant[i])) letters = letters | CharacterSet::of(written.substr(i, 1));
    }
    Regex spellings = Regex::choice({Regex::character(characters - ~plainInJson()),
                                     Regex::sequence({Regex::literal("\\"), Regex::character(letters)})});
    if (!spellings.matchesNothing()) return spellings;
    return Regex::literal(formatted("\\u{:04x}", std::uint32_t{characters.ranges().front().first}));
}

bool isRun(const Regex& regex) {
    return regex.kind == Regex::Kind::Repeat && regex.parts[0].kind == Regex::Kind::Character;
}

bool isLong(Count count) {
    return (count.most == unbounded ? count.least : count.most) > longestUncounted;
}

}  // namespace

Ebnf::Symbol addString(Ebnf& grammar, const Regex& content, const Notation& notation) {
    const bool isJson = notation.forbidden.empty();
    const bool isAnyText = isRun(content) && (~content.parts[0].characters).empty() && content.count.least == 0 &&
                           content.count.most == unbounded;
    if (isAnyText && !isJson) {
        return grammar.rule({{Ebnf::literal(notation.stringOpen), grammar.textWithout(notation.forbidden),
                              Ebnf::literal(notation.stringClose)}});
    }

    const auto firstOf = [](std::string_view marker) { return Regex::literal(marker.substr(0, 1)).characters; };
    const CharacterSet reserved = isJson ? ~plainInJson() : firstOf(notation.forbidden);
    const auto spellings = [&](const CharacterSet& characters) {
        return isJson ? spellingsInJson(characters) : Regex::character(characters - reserved);
    };
    const auto opened = [&](const Regex& text, std::string_view close) {
        return grammar.regex(Regex::sequence(
            {Regex::literal(notation.stringOpen), text.withCharacters(spellings), Regex::literal(close)}));
    };

    // A long run at the end, such as maxLength makes, is counted as it goes. Written out, it would be slow to compile.
    const auto endsInRun = [](const Regex& text) {
        const Regex& last = text.kind == Regex::Kind::Sequence && !text.parts.empty() ? text.parts.back() : text;
        return isRun(last) && isLong(last.count) && last.parts[0].characters.contains('t');
    };
    Ebnf::Choices choices;
    std::vector<Regex> others;
    for (const Regex& text : content.kind == Regex::Kind::Choice ? content.parts : std::vector{content}) {
        if (!endsInRun(text)) {
            others.push_back(text);
            continue;
        }
        std::vector<Regex> head = isRun(text) ? std::vector{text} : text.parts;
        const Regex run = std::move(head.back());
        head.pop_back();
        const CharacterSet characters = run.parts[0].characters - reserved - firstOf(notation.stringClose);
        choices.push_back({opened(Regex::sequence(std::move(head)), ""),
                           grammar.counted(characters, run.count, notation.stringClose)});
    }
    Ebnf::Symbol rest = opened(Regex::choice(std::move(others)), notation.stringClose);
    if (choices.empty()) return rest;
    choices.push_back({std::move(rest)});
    return grammar.rule(std::move(choices));
}

}  // namespace keel::chat
