#include <algorithm>
#include <cstdint>
#include <string>

#include "Chat/Jinja/Access.h"
#include "Chat/Jinja/Error.h"
#include "Chat/Jinja/Json.h"
#include "Chat/Jinja/Library.h"
#include "Chat/Jinja/Printing.h"
#include "Chat/Jinja/Strings.h"

namespace keel::jinja {
namespace {

Value asString(const Value& subject) {
    return likeString(subject, str(subject));
}

Value asMarkup(const Value& subject) {
    return Markup{str(subject)};
}

Value escapedAgain(const Value& subject) {
    return escaped(str(subject));
}

template <Case Wanted>
Value inCase(const Value& subject) {
    return likeString(subject, changeCase(str(subject), Wanted));
}

/// Jinja's words differ from Python's: an apostrophe does not start one.
Value inTitleCase(const Value& subject) {
    const Text text = str(subject);
    Text title;
    bool startsWord = true;
    forEachCharacter(text.view(), [&](char32_t code, std::size_t offset, std::size_t length) {
        title += changeCase(text.substr(offset, length), startsWord ? Case::Upper : Case::Lower);
        startsWord = isSpace(code) || std::u32string_view{U"-({[<"}.find(code) != nowhere;
    });
    return title;
}

Value trimmed(const Value& subject, const Arguments& arguments) {
    const auto [characters] = arguments.bind("chars");
    return likeString(subject, strip(str(subject), Side::Both, characters.isGiven() ? &characters->text() : nullptr));
}

Value centered(const Value& subject, const Arguments& arguments) {
    const auto [width] = arguments.bind("width");
    return likeString(subject, pad(str(subject), width.integerOr(80), Side::Both));
}

Value replaced(const Value& subject, const Arguments& arguments) {
    const auto [old, replacement, most] = arguments.bind("old", "new", "count");
    return replace(str(subject), str(*old), str(*replacement), most.integerOr(-1));
}

Value filledIn(const Value& subject, const Arguments& arguments) {
    if (arguments.named.size() == 0)
        return formatWithPercent(str(subject), {arguments.positional, SequenceKind::Tuple});
    if (!arguments.positional.empty()) raise("'format' takes positional arguments or named ones, but not both");
    return formatWithPercent(str(subject), arguments.named);
}

/// A string, or a number of spaces.
Text indentationOf(const Value& width) {
    return width.asText() != nullptr ? width.text() : repeat(Text{" "}, width.integer());
}

Value indented(const Value& subject, const Arguments& arguments) {
    const auto [width, first, blank] = arguments.bind("width", "first", "blank");
    const Text indentation = indentationOf(width.orElse(4));
    const Values lines = splitLines(subject.text() + Text{"\n"});
    Text out;
    for (const Value& line : lines) {
        const bool isFirst = &line == lines.data();
        if (!isFirst) out += "\n";
        if (isFirst ? first.isTrue() : blank.isTrue() || line.isTrue()) out += indentation;
        out += line.text();
    }
    return likeString(subject, out);
}

Value shortened(const Value& subject, const Arguments& arguments) {
    const auto [length, cutsWords, end, leeway] = arguments.bind("length", "killwords", "end", "leeway");
    const Text ending = end.orElse(Text{"..."}).text();
    const std::int64_t most = length.integerOr(255);
    const auto endingLength = static_cast<std::int64_t>(countCharacters(ending.view()));
    if (most < endingLength || leeway.integerOr(0) < 0) raise("'truncate' has too small a length or leeway");
    if (static_cast<std::int64_t>(lengthOf(subject)) - most <= leeway.integerOr(5)) return subject;
    const Text kept = subject.text().substr(0, offsetOfCharacter(subject.text().view(), most - endingLength));
    return (cutsWords.isTrue() ? kept : kept.substr(0, findLast(kept.view(), " "))) + ending;
}

Value countWords(const Value& subject) {
    std::size_t words = 0;
    bool isInWord = false;
    forEachCharacter(str(subject).view(), [&](char32_t code, auto...) {
        const bool wasInWord = std::exchange(isInWord, isAlphanumeric(code) || code == '_');
        if (isInWord && !wasInWord) ++words;
    });
    return words;
}

/// transformers' own, which escapes no HTML and sorts no keys.
Value asJson(const Value& subject, const Arguments& arguments) {
    const auto [asciiOnly, indent, separators, sortsKeys] =
        arguments.bind("ensure_ascii", "indent", "separators", "sort_keys");
    JsonStyle style{.asciiOnly = asciiOnly.isTrue(), .sortsKeys = sortsKeys.isTrue()};
    if (indent.isGiven()) {
        style.indent = indentationOf(*indent);
        style.afterItem = Text{","};
    }
    if (separators.isGiven()) {
        const Values pair = itemsOf(*separators);
        if (pair.size() != 2) raise("expected two separators; found {}", pair.size());
        style.afterItem = pair[0].text();
        style.afterKey = pair[1].text();
    }
    return toJson(subject, style);
}

constexpr NamedBuiltin filters[] = {
    {"capitalize", plain<inCase<Case::Capitalized>>},
    {"center", centered},
    {"e", plain<escaped>},
    {"escape", plain<escaped>},
    {"forceescape", plain<escapedAgain>},
    {"format", filledIn},
    {"indent", indented},
    {"lower", plain<inCase<Case::Lower>>},
    {"replace", replaced},
    {"safe", plain<asMarkup>},
    {"string", plain<asString>},
    {"title", plain<inTitleCase>},
    {"tojson", asJson},
    {"trim", trimmed},
    {"truncate", shortened},
    {"upper", plain<inCase<Case::Upper>>},
    {"wordcount", plain<countWords>},
};

}  // namespace

Builtin findTextFilter(std::string_view name) noexcept {
    return findIn(filters, name);
}

}  // namespace keel::jinja
