#include "Chat/Grammar/Ebnf.h"

#include <algorithm>
#include <utility>

#include "Common/Require.h"

namespace keel::chat {
namespace {

// xgrammar works out a mask for each state. For a wide one, which most words can go on from, it tries nearly every
// token.
constexpr std::size_t mostStates = 100'000;
constexpr std::size_t mostWideStates = 400;
constexpr std::size_t mostRegexStates = 4096;

/// Past this, xgrammar counts a regex's repeats as it goes, and then has to try every token at every step.
constexpr std::int64_t longestRepeat = 128;

bool isAlphanumeric(char32_t code) {
    return (code >= '0' && code <= '9') || ((code | 32) >= 'a' && (code | 32) <= 'z');
}

/// In a form that xgrammar's regexes and its classes both read.
std::string escaped(char32_t code) {
    if (isAlphanumeric(code)) return {static_cast<char>(code)};
    if (code > 0xFFFF) return formatted("\\u{{{:x}}}", std::uint32_t{code});
    return formatted("\\u{:04x}", std::uint32_t{code});
}

std::string quantifier(Count count) {
    if (count.most != unbounded) return formatted("{{{},{}}}", count.least, count.most);
    return count.least == 0 ? "*" : formatted("{{{},}}", count.least);
}

/// Writes a regex in xgrammar's syntax, and counts its states.
class RegexWriter {
public:
    void write(const Regex& regex, std::size_t copies = 1) {
        states += copies;
        require(states <= mostRegexStates, "the regular expression is too large once its repeats are written out");
        if (regex.kind == Regex::Kind::Character) return writeClass(regex.characters, copies);
        if (regex.kind == Regex::Kind::Repeat) return writeRepeat(regex.parts[0], regex.count, copies);
        text += '(';
        for (const Regex& part : regex.parts) {
            if (regex.kind == Regex::Kind::Choice && &part != regex.parts.data()) text += '|';
            write(part, copies);
        }
        text += ')';
    }

    std::string text;
    std::size_t states = 0;
    std::size_t wideStates = 0;

private:
    void writeClass(const CharacterSet& characters, std::size_t copies) {
        text += '[';
        for (const auto& [low, high] : characters.ranges()) {
            text += low == high ? escaped(low) : escaped(low) + '-' + escaped(high);
            if (high > 0x7F) states += copies;  // For the bytes after the first.
        }
        text += ']';
        const bool hasWords = characters.contains('e') && characters.contains('t');
        if (hasWords || characters.contains(U'\u4E00')) wideStates += copies;
    }

    void writeRepeat(const Regex& part, Count count, std::size_t copies) {
        const std::int64_t times = count.most == unbounded ? count.least : count.most;
        text += '(';
        if (times <= longestRepeat) {
            write(part, copies * static_cast<std::size_t>(std::max<std::int64_t>(times, 1)));
            text += quantifier(count);
        } else {
            if (count.least < longestRepeat) {
                writeRepeat(part, {count.least, longestRepeat - 1}, copies);
                text += '|';
            }
            writeRepeat(part, {longestRepeat, longestRepeat}, copies);
            const std::int64_t most = count.most == unbounded ? unbounded : count.most - longestRepeat;
            writeRepeat(part, {std::max<std::int64_t>(count.least - longestRepeat, 0), most}, copies);
        }
        text += ')';
    }
};

std::string bodyOf(const Ebnf::Choices& choices) {
    std::string body;
    for (const Ebnf::Sequence& sequence : choices) {
        if (!body.empty()) body += " |";
        for (const Ebnf::Symbol& symbol : sequence) body += ' ' + symbol.text;
        if (sequence.empty()) body += " \"\"";
    }
    return body;
}

bool allMatchable(const Ebnf::Sequence& sequence, const std::vector<bool>& matchable) {
    return std::ranges::all_of(sequence, [&](const auto& symbol) { return !symbol.rule || matchable[*symbol.rule]; });
}

}  // namespace

Ebnf::Symbol Ebnf::literal(std::string_view text) {
    std::string quoted = "\"";
    for (const char byte : text) {
        const auto code = static_cast<unsigned char>(byte);
        if (byte == '"' || byte == '\\') quoted += '\\';
        quoted += code < ' ' || code == 0x7F ? escaped(code) : std::string(1, byte);
    }
    return {quoted + '"'};
}

Ebnf::Symbol Ebnf::repeated(Symbol rule, Count count) {
    rule.text += quantifier(count);
    return rule;
}

Ebnf::Symbol Ebnf::rule(Choices choices) {
    const auto [entry, isNew] = known_.try_emplace(bodyOf(choices));
    if (isNew) {
        entry->second = declare();
        define(entry->second, std::move(choices));
    }
    return entry->second;
}

Ebnf::Symbol Ebnf::declare() {
    charge(1);
    rules_.emplace_back();
    return {formatted("r{}", rules_.size() - 1), rules_.size() - 1};
}

void Ebnf::define(const Symbol& rule, Choices choices) {
    for (const Sequence& sequence : choices) {
        for (const Symbol& symbol : sequence) {
            const bool isLiteral = symbol.text.starts_with('"');
            const bool isRepeat = symbol.rule && symbol.text.ends_with('}');
            charge(isLiteral ? symbol.text.size() - 2 : isRepeat ? longestRepeat : 1);
        }
    }
    rules_[rule.rule.value()] = std::move(choices);
}

Ebnf::Symbol Ebnf::regex(const Regex& regex) {
    if (regex.matchesNothing()) return rule({});
    RegexWriter writer;
    writer.write(regex);
    const std::size_t before = rules_.size();
    Symbol symbol = rule({{{"Regex(" + literal(writer.text).text + ")"}}});
    if (rules_.size() > before) charge(writer.states, writer.wideStates);
    return symbol;
}

Ebnf::Symbol Ebnf::counted(const CharacterSet& characters, Count count, std::string_view close) {
    if (count.least > count.most || (characters.empty() && count.least > 0)) return rule({});
    if (count.most == 0 || characters.empty()) return rule({{literal(close)}});

    // xgrammar counts only a negated class.
    std::string others = "[^\\ud800-\\udfff";
    const CharacterSet excluded = ~characters;
    for (const auto& [low, high] : excluded.ranges()) {
        others += formatted("\\U{:08x}-\\U{:08x}", std::uint32_t{low}, std::uint32_t{high});
    }
    if (known_.try_emplace(others).second) charge(8 * excluded.ranges().size(), 4);
    return rule({{{others + ']' + quantifier(count)}, literal(close)}});
}

Ebnf::Symbol Ebnf::textWithout(std::string_view marker) {
    return rule({{{"TagDispatch(excludes=(" + literal(marker).text + ",), loop_after_dispatch=false)"}}});
}

void Ebnf::charge(std::size_t states, std::size_t wideStates) {
    states_ += states;
    wideStates_ += wideStates;
    require(states_ <= mostStates, "the format is too large: its grammar has more than {} states", mostStates);
    require(wideStates_ <= mostWideStates,
            "the format is too large: its patterns count out more than {} letters. Use * or + for a long run",
            mostWideStates);
}

std::vector<bool> Ebnf::findMatchable() const {
    std::vector<bool> matchable(rules_.size());
    for (bool changed = true; changed;) {
        changed = false;
        for (std::size_t i = 0; i < rules_.size(); ++i) {
            const auto matches = [&](const Sequence& sequence) { return allMatchable(sequence, matchable); };
            if (!matchable[i] && std::ranges::any_of(rules_[i], matches)) matchable[i] = changed = true;
        }
    }
    return matchable;
}

bool Ebnf::canMatch(const Symbol& symbol) const {
    return allMatchable({symbol}, findMatchable());
}

std::string Ebnf::write(const Symbol& root) const {
    const std::vector<bool> matchable = findMatchable();
    require(allMatchable({root}, matchable), "no answer can match the format");
    std::string text = "root ::= " + root.text + '\n';
    for (std::size_t i = 0; i < rules_.size(); ++i) {
        Choices choices = rules_[i];
        std::erase_if(choices, [&](const Sequence& sequence) { return !allMatchable(sequence, matchable); });
        if (!choices.empty()) text += formatted("r{} ::={}\n", i, bodyOf(choices));
    }
    return text;
}

}  // namespace keel::chat
