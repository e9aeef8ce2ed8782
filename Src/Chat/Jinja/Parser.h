#pragma once

#include <initializer_list>
#include <string_view>

#include "Chat/Jinja/ExpressionParser.h"
#include "Chat/Jinja/Syntax.h"

namespace keel::jinja {

/// Reads a template's statements.
class Parser : public ExpressionParser {
public:
    using ExpressionParser::ExpressionParser;

    Body parse();

private:
    /// Reads as far as a tag that starts with one of these words, and leaves that word as the next token.
    Body statementsUntil(std::initializer_list<std::string_view> ends);
    /// The same, from the end of the tag that opens the body.
    Body bodyUntil(std::initializer_list<std::string_view> ends);
    /// Adds a body with only one possible end, and takes that end.
    void readBody(Statement& statement, std::string_view end);
    Statement tag();

    void readIf(Statement& statement);
    void readFor(Statement& statement);
    void readSet(Statement& statement);
    void readWith(Statement& statement);
    void readFilter(Statement& statement);
    void readMacro(Statement& statement);
    void readCall(Statement& statement);
    void readParameters(Signature& signature);
    void readMacroBody(Statement& statement, std::string_view end);
    Expression filters(Expression subject);

    bool isInLoop_ = false;
};

}  // namespace keel::jinja
