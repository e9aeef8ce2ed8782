#include "Chat/Jinja/Template.h"

#include "Chat/Jinja/Error.h"
#include "Chat/Jinja/Interpreter.h"
#include "Chat/Jinja/Parser.h"

namespace keel::jinja {
namespace {

/// Refuses filters and tests that are lacking, unless they are in a branch or a macro that may never be reached.
void requireBuiltins(const Expression& expression) {
    if (expression.kind == Expression::Kind::Conditional) return;
    for (const Expression& operand : expression.operands) requireBuiltins(operand);
    try {
        if (expression.kind == Expression::Kind::Filter) filterCalled(expression.name.view());
        if (expression.kind == Expression::Kind::Test) testCalled(expression.name.view());
    } catch (Error& error) {
        error.line = expression.line;
        throw;
    }
}

void requireBuiltins(const Body& body) {
    for (const Statement& statement : body) {
        if (statement.kind == Statement::Kind::If || statement.kind == Statement::Kind::Macro) continue;
        for (const Expression& expression : statement.expressions) requireBuiltins(expression);
        for (const Body& inner : statement.bodies) requireBuiltins(inner);
    }
}

}  // namespace

Template::Template(std::string_view source) {
    Parser parser{source};
    body_ = std::make_shared<const Body>(parser.parse());
    requireBuiltins(*body_);
    for (const auto& [name, count] : parser.mentions()) names_.push_back(name);
}

Text Template::render(const Dict& variables) const {
    return Interpreter{variables}.run(*body_);
}

}  // namespace keel::jinja
