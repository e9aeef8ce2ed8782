#include <algorithm>
#include <charconv>
#include <cstddef>
#include <optional>
#include <string_view>
#include <utility>

#include "Chat/Grammar/Regex.h"
#include "Common/Require.h"
#include "Formats/Support/Utf8.h"

namespace keel::chat {
namespace {

using Kind = Regex::Kind;

constexpr std::size_t mostBytes = 8192;
constexpr int mostDepth = 32;

CharacterSet digits() {
    return CharacterSet::between('0', '9');
}

CharacterSet wordCharacters() {
    return digits() | CharacterSet::between('a', 'z') | CharacterSet::between('A', 'Z') | CharacterSet::of(U"_");
}

/// ECMAScript and Python agree on these.
CharacterSet spaces() {
    return CharacterSet::of(U" \t\n\v\f\r\u00A0\u1680\u2028\u2029\u202F\u205F\u3000") |
           CharacterSet::between(0x2000, 0x200A);
}

/// Only one of the two calls these spaces, so neither \s nor \S gives them.
CharacterSet disputedSpaces() {
    return CharacterSet::of(U"\x1C\x1D\x1E\x1F\x85\uFEFF");
}

class Parser {
public:
    explicit Parser(std::string_view pattern) : pattern_(pattern), rest_(pattern) {
        require(pattern.size() <= mostBytes, "the regular expression has more than {} bytes", mostBytes);
        require(!formats::findInvalidUtf8(pattern), "the regular expression is not valid UTF-8");
    }

    Regex whole() {
        Regex regex = alternatives(0);
        if (!rest_.empty()) reject("a ')' that closes nothing");
        return regex;
    }

private:
    [[noreturn]] void reject(std::string_view what) const {
        refuse("the regular expression has {}, near byte {}", what, pattern_.size() - rest_.size());
    }

    bool take(std::string_view text) {
        if (!rest_.starts_with(text)) return false;
        rest_.remove_prefix(text.size());
        return true;
    }

    char32_t takeCharacter() {
        if (rest_.empty()) reject("an unfinished escape or class");
        const formats::Utf8Character first = formats::firstCharacter(rest_);
        rest_.remove_prefix(first.length);
        return first.code;
    }

    std::optional<std::int64_t> takeNumber(int base = 10, std::size_t mostDigits = 9) {
        std::uint32_t number = 0;
        const char* const begin = rest_.data();
        const auto [end, error] = std::from_chars(begin, begin + std::min(mostDigits, rest_.size()), number, base);
        if (error != std::errc{}) return std::nullopt;
        rest_.remove_prefix(static_cast<std::size_t>(end - begin));
        return number;
    }

    Regex alternatives(int depth) {
        if (depth > mostDepth) reject(formatted("groups more than {} deep", mostDepth));
        std::vector<Regex> choices;
        do {
            std::vector<Regex> items;
            while (!rest_.empty() && rest_[0] != '|' && rest_[0] != ')') items.push_back(item(depth));
            choices.push_back(Regex::sequence(std::move(items)));
        } while (take("|"));
        return Regex::choice(std::move(choices));
    }

    Regex item(int depth) {
        if (quantifier()) reject("a quantifier with nothing to repeat");
        Regex part = atom(depth);
        const std::optional<Count> count = quantifier();
        if (!count) return part;
        take("?");  // A lazy quantifier matches the same whole texts.
        return Regex::repeat(std::move(part), *count);
    }

    std::optional<Count> quantifier() {
        if (take("*")) return Count{};
        if (take("+")) return Count{.least = 1};
        if (take("?")) return Count{.most = 1};
        if (rest_.starts_with("{,")) reject("a count with no minimum");
        if (rest_.size() < 2 || rest_[0] != '{' || rest_[1] < '0' || rest_[1] > '9') return std::nullopt;
        take("{");
        const std::int64_t least = takeNumber().value_or(0);
        const std::int64_t most = take(",") ? takeNumber().value_or(unbounded) : least;
        if (!take("}") || least > most) reject("a damaged count");
        return Count{least, most};
    }

    Regex atom(int depth) {
        if (take("^")) return {.kind = Kind::Start};
        if (take("$")) return {.kind = Kind::End};
        if (take(".")) return Regex::character(~CharacterSet::of(U"\n\r\u2028\u2029"));
        if (take("[")) return Regex::character(characterClass());
        if (take("(")) return group(depth);
        if (rest_.starts_with("\\b") || rest_.starts_with("\\B")) reject("a word boundary, which is not supported");
        if (const std::optional<CharacterSet> named = namedClass()) return Regex::character(*named);
        const char32_t code = single();
        return Regex::character(CharacterSet::between(code, code));
    }

    Regex group(int depth) {
        if (take("?=") || take("?!")) reject("a lookahead, which is not supported");
        if (take("?<=") || take("?<!")) reject("a lookbehind, which is not supported");
        if (take("?<") || take("?P<")) {
            while (wordCharacters().contains(rest_.empty() ? 0 : static_cast<unsigned char>(rest_[0]))) takeCharacter();
            if (!take(">")) reject("a damaged name for a group");
        } else if (take("?") && !take(":")) {
            reject("flags or a special group, which are not supported");
        }
        Regex inner = alternatives(depth + 1);
        if (!take(")")) reject("a '(' that is never closed");
        return inner;
    }

    CharacterSet characterClass() {
        const bool isNegated = take("^");
        if (rest_.starts_with("]")) reject("an empty class");
        CharacterSet set;
        while (!take("]")) {
            if (rest_.starts_with("[:")) reject("a POSIX class, which is not supported");
            if (isNegated && (rest_.starts_with("\\s") || rest_.starts_with("\\S"))) set = set | disputedSpaces();
            if (const std::optional<CharacterSet> named = namedClass()) {
                set = set | *named;
                continue;
            }
            const char32_t low = single();
            const char32_t high = !rest_.starts_with("-]") && take("-") ? single() : low;
            if (high < low) reject("a range that runs backwards");
            set = set | CharacterSet::between(low, high);
        }
        return isNegated ? ~set : set;
    }

    std::optional<CharacterSet> namedClass() {
        if (take("\\d")) return digits();
        if (take("\\D")) return ~digits();
        if (take("\\w")) return wordCharacters();
        if (take("\\W")) return ~wordCharacters();
        if (take("\\s")) return spaces();
        if (take("\\S")) return ~(spaces() | disputedSpaces());
        return std::nullopt;
    }

    /// One character, plain or escaped.
    char32_t single() {
        if (!take("\\")) return takeCharacter();
        const char32_t code = takeCharacter();
        switch (code) {
            case 'b': return '\b';
            case 'f': return '\f';
            case 'n': return '\n';
            case 'r': return '\r';
            case 't': return '\t';
            case 'v': return '\v';
            case 'x': return hexadecimal(2);
            case 'u': return unicodeEscape();
            case 'p':
            case 'P': reject("a Unicode property, which is not supported");
            default: break;
        }
        if (code == '0' && (rest_.empty() || rest_[0] < '0' || rest_[0] > '9')) return 0;
        if (code == 'k' || digits().contains(code)) reject("a backreference or octal escape, which is not supported");
        if (code != '_' && wordCharacters().contains(code)) {
            reject(formatted("the escape \\{}, which is not supported here", static_cast<char>(code)));
        }
        return code;
    }

    char32_t hexadecimal(std::size_t length) {
        const std::size_t before = rest_.size();
        const std::optional<std::int64_t> code = takeNumber(16, length);
        if (!code || before - rest_.size() != length) reject("a damaged escape");
        return static_cast<char32_t>(*code);
    }

    char32_t unicodeEscape() {
        if (take("{")) {
            const std::optional<std::int64_t> code = takeNumber(16, 6);
            if (!code || *code > CharacterSet::last || !take("}")) reject("a damaged escape");
            return static_cast<char32_t>(*code);
        }
        const char32_t code = hexadecimal(4);
        if (code >> 10 != 0xD800 >> 10 || !take("\\u")) return code;
        const char32_t low = hexadecimal(4);
        if (low >> 10 != 0xDC00 >> 10) reject("half of a surrogate pair");
        return 0x10000 + ((code & 0x3FF) << 10 | (low & 0x3FF));
    }

    std::string_view pattern_;
    std::string_view rest_;
};

/// Removes the anchors of one kind that stand at their own edge, and says whether there were any.
bool dropAnchors(Regex& regex, Kind anchor) {
    if (regex.kind == anchor) {
        regex = {};
        return true;
    }
    if (regex.kind == Kind::Sequence && !regex.parts.empty()) {
        return dropAnchors(anchor == Kind::Start ? regex.parts.front() : regex.parts.back(), anchor);
    }
    bool found = false;
    if (regex.kind == Kind::Choice || (regex.kind == Kind::Repeat && regex.count.most == 1)) {
        for (Regex& part : regex.parts) found |= dropAnchors(part, anchor);
    }
    return found;
}

void requireNoAnchor(const Regex& regex) {
    require(regex.kind != Kind::Start && regex.kind != Kind::End,
            "the regular expression has a '^' or '$' that is not at its start or end");
    for (const Regex& part : regex.parts) requireNoAnchor(part);
}

Regex parsed(std::string_view pattern, const Regex& padding) {
    Regex whole = Parser(pattern).whole();
    std::vector<Regex> choices = whole.kind == Kind::Choice ? std::move(whole.parts) : std::vector{std::move(whole)};
    for (Regex& choice : choices) {
        const bool starts = dropAnchors(choice, Kind::Start);
        const bool ends = dropAnchors(choice, Kind::End);
        requireNoAnchor(choice);
        choice = choice.withCharacters(Regex::character);  // Tidies away the anchors' places.
        choice = Regex::sequence({ends && !starts ? padding : Regex{}, std::move(choice), ends ? Regex{} : padding});
    }
    return Regex::choice(std::move(choices));
}

}  // namespace

Regex Regex::parse(std::string_view pattern) {
    return parsed(pattern, {});
}

Regex Regex::parseToFind(std::string_view pattern) {
    return parsed(pattern, repeat(character(CharacterSet::all()), {}));
}

}  // namespace keel::chat
