#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "Chat/Grammar/Regex.h"
#include "Chat/Grammar/RegexCost.h"

namespace keel::chat {

/// A grammar, on its way to xgrammar's notation. It refuses to grow past what compiles in a few seconds.
class Ebnf {
public:
    struct Symbol {
        std::string text;
        std::optional<std::size_t> rule;
    };
    using Sequence = std::vector<Symbol>;
    /// With none, nothing matches.
    using Choices = std::vector<Sequence>;

    static Symbol literal(std::string_view text);
    /// The count's least is one or more.
    static Symbol repeated(Symbol rule, Count count);

    /// Equal rules are made once, so that they share their masks.
    Symbol rule(Choices choices);
    /// For a rule that refers to itself.
    Symbol declare();
    void define(const Symbol& rule, Choices choices);

    Symbol regex(const Regex& regex);
    /// For one that ends the reply.
    Symbol finalRegex(const Regex& regex);
    /// Some of these characters, and then `close`, whose first is not among them. A large count costs nothing.
    Symbol counted(const CharacterSet& characters, Count count, std::string_view close);
    /// Any bytes that do not contain the marker.
    Symbol textWithout(std::string_view marker);

    /// Whether a text of finite length matches.
    bool canMatch(const Symbol& symbol) const;
    /// Leaves out the choices that can never end, so that no answer is led into one.
    std::string write(const Symbol& root) const;

private:
    Symbol regexBefore(const Regex& regex, std::string_view lookahead);
    void charge(GrammarCost cost);
    std::vector<bool> findMatchable() const;

    std::vector<Choices> rules_;
    std::map<std::string, Symbol> known_;
    GrammarCost cost_;
    std::size_t regexStates_ = 0;  ///< Unlike the cost, this counts a repeated regex each time.
};

}  // namespace keel::chat
