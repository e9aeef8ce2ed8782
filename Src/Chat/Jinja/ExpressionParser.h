#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "Chat/Jinja/Syntax.h"
#include "Chat/Jinja/TokenStream.h"

namespace keel::jinja {

/// Reads expressions, with Jinja's precedence.
class ExpressionParser : public TokenStream {
public:
    using TokenStream::TokenStream;

    Expression expression();
    /// One expression, or several with commas between them. A statement may keep a following `if` for itself.
    Expression tuple(bool takesIf = true);
    /// What can be assigned to: a name, names with commas, or a namespace's attribute.
    Expression target();
    /// Reads a filter's name and arguments.
    Expression filter(Expression subject);
    Expression node(Expression::Kind kind) const { return {.kind = kind, .line = peek().line}; }

    /// How often each variable has been named so far.
    const std::map<std::string, std::size_t, std::less<>>& mentions() const noexcept { return mentions_; }

private:
    Expression disjunction();
    Expression conjunction();
    Expression negation();
    Expression comparison();
    Expression binary(std::size_t precedence);
    Expression unary();
    Expression filtered();
    Expression primary();
    Expression name();
    Expression postfix(Expression subject);
    Expression subscript(Expression subject);
    Expression test(Expression subject);
    /// Adds operands up to a closing bracket.
    template <class Read>
    void readUntil(std::string_view closer, Read readOne);
    void readArguments(Expression& call);
    template <class... Operands>
    Expression node(Expression::Kind kind, Expression first, Operands... others) const;

    std::map<std::string, std::size_t, std::less<>> mentions_;
};

}  // namespace keel::jinja
