#include <algorithm>
#include <cstdint>
#include <optional>

#include "Chat/Jinja/Access.h"
#include "Chat/Jinja/Error.h"
#include "Chat/Jinja/Library.h"
#include "Chat/Jinja/Printing.h"
#include "Chat/Jinja/Strings.h"

namespace keel::jinja {
namespace {

using enum Side;

const Text* textIfGiven(const Argument& argument) {
    return argument.isGiven() ? &argument->text() : nullptr;
}

/// What a search looks through.
struct Window {
    Window(const Value& subject, const Argument& start, const Argument& end) : whole(subject.text().view()) {
        const std::int64_t first = start.integerOr(0);
        offset = offsetOfCharacter(whole, first);
        const std::size_t stop = end.isGiven() ? offsetOfCharacter(whole, end->integer()) : whole.size();
        exists = offset <= stop && (first <= 0 || std::cmp_less_equal(first, countCharacters(whole)));
        if (exists) text = whole.substr(offset, stop - offset);
    }

    std::string_view whole;
    std::string_view text;
    std::size_t offset = 0;
    bool exists = false;  ///< If not, even an empty string is not found in it.
};

template <Case Wanted>
Value inCase(const Value& subject) {
    return likeString(subject, changeCase(subject.text(), Wanted));
}

template <Side From>
Value stripped(const Value& subject, const Arguments& arguments) {
    const auto [characters] = arguments.bind("chars");
    return likeString(subject, strip(subject.text(), From, textIfGiven(characters)));
}

template <Side From>
Value parts(const Value& subject, const Arguments& arguments) {
    const auto [separator, most] = arguments.bind("sep", "maxsplit");
    return split(subject.text(), textIfGiven(separator), most.integerOr(-1), From);
}

Value lines(const Value& subject, const Arguments& arguments) {
    const auto [keepEnds] = arguments.bind("keepends");
    return splitLines(subject.text(), keepEnds.isTrue());
}

template <Side From>
Value partition(const Value& subject, const Arguments& arguments) {
    const auto [separator] = arguments.bind("sep");
    Values three = split(subject.text(), &separator->text(), 1, From);
    if (three.size() == 1) {
        three.insert(From == Left ? three.end() : three.begin(), 2, Text{});
    } else {
        // The subject's own bytes, which have their own origin.
        three.insert(three.begin() + 1, subject.text().substr(three[0].text().size(), separator->text().size()));
    }
    return {std::move(three), SequenceKind::Tuple};
}

bool hasAffix(std::string_view text, std::string_view affix, Side side) {
    Budget::spendOnBytes(affix.size());
    return side == Left ? text.starts_with(affix) : text.ends_with(affix);
}

template <Side At>
Value isAffixed(const Value& subject, const Arguments& arguments) {
    const auto [affix, start, end] = arguments.bind("affix", "start", "end");
    const Window window{subject, start, end};
    const auto matches = [&](const Value& one) {
        return hasAffix(window.text, one.text().view(), At) && window.exists;
    };
    return affix->isA(SequenceKind::Tuple) ? std::ranges::any_of(affix->asSequence()->items, matches) : matches(*affix);
}

template <Side At>
Value withoutAffix(const Value& subject, const Arguments& arguments) {
    const auto [affix] = arguments.bind("affix");
    const Text& text = subject.text();
    const std::size_t size = affix->text().size();
    if (!hasAffix(text.view(), affix->text().view(), At)) return subject;
    return likeString(subject, text.substr(At == Left ? size : 0, text.size() - size));
}

template <Side From, bool MustFind>
Value position(const Value& subject, const Arguments& arguments) {
    const auto [wanted, start, end] = arguments.bind("sub", "start", "end");
    const Window window{subject, start, end};
    const std::string_view part = wanted->text().view();
    const std::size_t at = From == Left ? findFirst(window.text, part) : findLast(window.text, part);
    if (at != nowhere && window.exists) return countCharacters(window.whole.substr(0, window.offset + at));
    if (MustFind) raise("the substring is not found");
    return -1;
}

Value count(const Value& subject, const Arguments& arguments) {
    const auto [wanted, start, end] = arguments.bind("sub", "start", "end");
    const Window window{subject, start, end};
    const std::string_view part = wanted->text().view();
    if (part.empty()) return window.exists ? countCharacters(window.text) + 1 : 0;
    std::size_t found = 0;
    for (std::size_t at = 0; (at = findFirst(window.text, part, at)) != nowhere; at += part.size()) ++found;
    return found;
}

Value replaced(const Value& subject, const Arguments& arguments) {
    const auto [old, replacement, most] = arguments.bind("old", "new", "count");
    const Text added = subject.is<Markup>() ? escaped(*replacement).text : replacement->text();
    return likeString(subject, replace(subject.text(), old->text(), added, most.integerOr(-1)));
}

Value joined(const Value& subject, const Arguments& arguments) {
    const auto [items] = arguments.bind("iterable");
    return join(itemsOf(*items), subject.text());
}

template <Side At>
Value padded(const Value& subject, const Arguments& arguments) {
    const auto [width, fill] = arguments.bind("width", "fillchar");
    return likeString(subject, pad(subject.text(), width->integer(), At, fill.orElse(Text{" "}).text()));
}

Value zeroFilled(const Value& subject, const Arguments& arguments) {
    const auto [width] = arguments.bind("width");
    const Text& text = subject.text();
    const int sign = text.view().starts_with('-') || text.view().starts_with('+') ? 1 : 0;
    return text.substr(0, sign) +
           pad(text.substr(sign), std::max<std::int64_t>(width->integer(), 0) - sign, Left, Text{"0"});
}

Value filledIn(const Value& subject, const Arguments& arguments) {
    return formatWithBraces(subject.text(), arguments);
}

Value filledInFrom(const Value& subject, const Arguments& arguments) {
    const auto [mapping] = arguments.bind("mapping");
    return formatWithBraces(subject.text(), {.named = mapping->dict()});
}

bool isAscii(char32_t code) noexcept {
    return code < 0x80;
}

template <auto Test, bool IfEmpty = false>
Value isAll(const Value& subject) {
    bool passes = IfEmpty || !subject.text().empty();
    forEachCharacter(subject.text().view(), [&](char32_t code, auto...) { passes = passes && Test(code); });
    return passes;
}

/// There are cased characters, and each of them passes.
template <auto Test>
Value isEachCased(const Value& subject) {
    std::optional<bool> passes;
    forEachCharacter(subject.text().view(), [&](char32_t code, auto...) {
        if (isCased(code)) passes = passes.value_or(true) && Test(code);
    });
    return passes.value_or(false);
}

Value isTitle(const Value& subject) {
    return areEqual(inCase<Case::Title>(subject), subject) && isEachCased<isCased>(subject).isTrue();
}

constexpr NamedBuiltin methods[] = {
    {"capitalize", plain<inCase<Case::Capitalized>>},
    {"casefold", plain<inCase<Case::Folded>>},
    {"center", padded<Both>},
    {"count", count},
    {"endswith", isAffixed<Right>},
    {"find", position<Left, false>},
    {"format", filledIn},
    {"format_map", filledInFrom},
    {"index", position<Left, true>},
    {"isalnum", plain<isAll<isAlphanumeric>>},
    {"isalpha", plain<isAll<isLetter>>},
    {"isascii", plain<isAll<isAscii, true>>},
    {"isdecimal", plain<isAll<isDecimal>>},
    {"isdigit", plain<isAll<isDigit>>},
    {"islower", plain<isEachCased<isLower>>},
    {"isnumeric", plain<isAll<isNumeric>>},
    {"isprintable", plain<isAll<isPrintable, true>>},
    {"isspace", plain<isAll<isSpace>>},
    {"istitle", plain<isTitle>},
    {"isupper", plain<isEachCased<isUpper>>},
    {"join", joined},
    {"ljust", padded<Right>},
    {"lower", plain<inCase<Case::Lower>>},
    {"lstrip", stripped<Left>},
    {"partition", partition<Left>},
    {"removeprefix", withoutAffix<Left>},
    {"removesuffix", withoutAffix<Right>},
    {"replace", replaced},
    {"rfind", position<Right, false>},
    {"rindex", position<Right, true>},
    {"rjust", padded<Left>},
    {"rpartition", partition<Right>},
    {"rsplit", parts<Right>},
    {"rstrip", stripped<Right>},
    {"split", parts<Left>},
    {"splitlines", lines},
    {"startswith", isAffixed<Left>},
    {"strip", stripped<Both>},
    {"swapcase", plain<inCase<Case::Swapped>>},
    {"title", plain<inCase<Case::Title>>},
    {"upper", plain<inCase<Case::Upper>>},
    {"zfill", zeroFilled},
};

}  // namespace

Builtin findStringMethod(std::string_view name) noexcept {
    return findIn(methods, name);
}

}  // namespace keel::jinja
