#include "Chat/Grammar/Ebnf.h"

#include <algorithm>
#include <utility>

#include "Common/Require.h"

namespace keel::chat {
namespace {

constexpr GrammarCost mostCost{.states = 100'000, .passes = 256};
constexpr std::size_t mostRegexStates = 500'000;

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

std::string classOf(const CharacterSet& characters) {
    // xgrammar lets overlong UTF-8 into a range whose characters differ in length, so each length has its own class.
    std::string text;
    char32_t first = 0;
    for (const char32_t last : {U'\x7F', U'\u07FF', U'\uFFFF', CharacterSet::last}) {
        std::string ranges;
        for (const auto& [low, high] : characters.ranges()) {
            if (low <= last && high >= first)
                ranges += escaped(std::max(low, first)) + '-' + escaped(std::min(high, last));
        }
        if (!ranges.empty()) text += (text.empty() ? "[" : "|[") + ranges + ']';
        first = last + 1;
    }
    return '(' + text + ')';
}

std::string repeatOf(const std::string& part, Count count) {
    // xgrammar's {n,} can match too much, by going back into the middle of the part.
    if (count.most == unbounded && count.least > 0) {
        return '(' + repeatOf(part, {count.least, count.least}) + repeatOf(part, {}) + ')';
    }
    if (count.most == unbounded || count.most <= longestRepeat) return '(' + part + quantifier(count) + ')';
    const Count rest{std::max<std::int64_t>(count.least - longestRepeat, 0), count.most - longestRepeat};
    const std::string fewer = count.least < longestRepeat ? repeatOf(part, {count.least, longestRepeat - 1}) + '|' : "";
    return '(' + fewer + repeatOf(part, {longestRepeat, longestRepeat}) + repeatOf(part, rest) + ')';
}

/// In xgrammar's syntax, as one group.
std::string textOf(const Regex& regex) {
    if (regex.kind == Regex::Kind::Character) return classOf(regex.characters);
    if (regex.kind == Regex::Kind::Repeat) return repeatOf(textOf(regex.parts[0]), regex.count);
    std::string text;
    for (const Regex& part : regex.parts) {
        if (regex.kind == Regex::Kind::Choice && !text.empty()) text += '|';
        text += textOf(part);
    }
    return '(' + text + ')';
}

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
    charge({1});
    rules_.emplace_back();
    return {formatted("r{}", rules_.size() - 1), rules_.size() - 1};
}

void Ebnf::define(const Symbol& rule, Choices choices) {
    for (const Sequence& sequence : choices) {
        for (const Symbol& symbol : sequence) {
            const bool isLiteral = symbol.text.starts_with('"');
            const bool isRepeat = symbol.rule && symbol.text.ends_with('}');
            charge({isLiteral ? symbol.text.size() - 2 : isRepeat ? std::size_t{longestRepeat} : 1});
        }
    }
    rules_[rule.rule.value()] = std::move(choices);
}

Ebnf::Symbol Ebnf::regex(const Regex& regex) {
    return regexBefore(regex, "");
}

Ebnf::Symbol Ebnf::finalRegex(const Regex& regex) {
    // Told that no real text follows, xgrammar rules out the tokens that run past the end once, and not at every step.
    return regexBefore(regex, R"( (="\u0000"))");
}

Ebnf::Symbol Ebnf::regexBefore(const Regex& regex, std::string_view lookahead) {
    if (regex.matchesNothing()) return rule({});
    const GrammarCost cost = costOf(regex);
    regexStates_ += cost.states;
    require(regexStates_ <= mostRegexStates, "the format is too large: it repeats too many patterns and ranges");
    const std::size_t before = rules_.size();
    Symbol symbol = rule({{{formatted("Regex({}){}", literal(textOf(regex)).text, lookahead)}}});
    if (rules_.size() > before) charge(cost);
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
    if (known_.try_emplace(others).second) charge({8 * excluded.ranges().size(), 4});
    return rule({{{others + ']' + quantifier(count)}, literal(close)}});
}

Ebnf::Symbol Ebnf::textWithout(std::string_view marker) {
    return rule({{{"TagDispatch(excludes=(" + literal(marker).text + ",), loop_after_dispatch=false)"}}});
}

void Ebnf::charge(GrammarCost cost) {
    cost_ = {cost_.states + cost.states, cost_.passes + cost.passes};
    require(cost_.states <= mostCost.states, "the format is too large: its grammar has more than {} states",
            mostCost.states);
    require(cost_.passes <= mostCost.passes,
            "the format is too large: its patterns count out more than {} letters, or can match in too many ways",
            mostCost.passes);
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
