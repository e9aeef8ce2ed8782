#include "Chat/Jinja/Parser.h"

#include <algorithm>
#include <array>
#include <utility>

#include "Chat/Jinja/Error.h"
#include "Formats/Support/File.h"

namespace keel::jinja {

using enum Statement::Kind;

Body Parser::parse() {
    try {
        return statementsUntil({});
    } catch (Error& error) {
        error.line = peek().line;
        throw;
    }
}

Body Parser::statementsUntil(std::initializer_list<std::string_view> ends) {
    const Level level{*this};
    Body body;
    while (peek().kind != Token::Kind::End) {
        const Token& token = next();
        if (token.kind == Token::Kind::OpenTag) {
            if (std::ranges::any_of(ends, [&](std::string_view end) { return sees(end); })) return body;
            body.push_back(tag());
            expect(Token::Kind::CloseTag, "'%}'");
        } else if (token.kind == Token::Kind::OpenOutput) {
            body.emplace_back(Output, token.line).expressions.push_back(tuple());
            expect(Token::Kind::CloseOutput, "'}}'");
        } else {
            body.emplace_back(Output, token.line)
                .expressions.push_back({.line = token.line, .constant = token.spelling});
        }
    }
    if (ends.size() > 0) expected(formats::quote(*ends.begin()));
    return body;
}

Body Parser::bodyUntil(std::initializer_list<std::string_view> ends) {
    accept(":");
    expect(Token::Kind::CloseTag, "'%}'");
    return statementsUntil(ends);
}

void Parser::readBody(Statement& statement, std::string_view end) {
    statement.bodies.push_back(bodyUntil({end}));
    next();
}

Statement Parser::tag() {
    Statement statement{.line = peek().line};
    const std::string_view word = expect(Token::Kind::Name, "a tag's name").spelling.view();
    if (word == "if") {
        readIf(statement);
    } else if (word == "for") {
        readFor(statement);
    } else if (word == "set") {
        readSet(statement);
    } else if (word == "with") {
        readWith(statement);
    } else if (word == "filter") {
        readFilter(statement);
    } else if (word == "macro") {
        readMacro(statement);
    } else if (word == "call") {
        readCall(statement);
    } else if (word == "generation") {
        statement.kind = With;  // It marks what a model is trained on, and here is only a scope.
        readBody(statement, "endgeneration");
    } else if (word == "print") {
        statement.expressions.push_back(expression());
    } else if (word == "break" || word == "continue") {
        if (!isInLoop_) raise("'{}' is outside a loop", word);
        statement.kind = word == "break" ? Break : Continue;
    } else if (word.starts_with("end") || word == "else" || word == "elif") {
        raise("'{}' is out of place", word);
    } else {
        lacks("the tag " + formats::quote(word));
    }
    return statement;
}

void Parser::readIf(Statement& statement) {
    statement.kind = If;
    do {
        statement.expressions.push_back(tuple(false));
        statement.bodies.push_back(bodyUntil({"endif", "elif", "else"}));
    } while (accept("elif"));
    statement.bodies.push_back(accept("else") ? bodyUntil({"endif"}) : Body{});
    next();
}

void Parser::readFor(Statement& statement) {
    statement.kind = For;
    statement.expressions.push_back(target());
    expect("in");
    statement.expressions.push_back(tuple(false));
    if (accept("if")) statement.expressions.push_back(expression());
    statement.isRecursive = accept("recursive");

    const bool wasInLoop = std::exchange(isInLoop_, true);
    statement.bodies.push_back(bodyUntil({"endfor", "else"}));
    isInLoop_ = wasInLoop && !statement.isRecursive;
    statement.bodies.push_back(accept("else") ? bodyUntil({"endfor"}) : Body{});
    isInLoop_ = wasInLoop;
    next();
}

void Parser::readSet(Statement& statement) {
    statement.expressions.push_back(target());
    statement.kind = accept("=") ? Set : SetBlock;
    statement.expressions.push_back(statement.kind == Set ? tuple() : filters(node(Expression::Kind::Block)));
    if (statement.kind == SetBlock) readBody(statement, "endset");
}

void Parser::readWith(Statement& statement) {
    statement.kind = With;
    while (peek().kind != Token::Kind::CloseTag) {
        if (!statement.expressions.empty()) expect(",");
        statement.expressions.push_back(target());
        expect("=");
        statement.expressions.push_back(expression());
    }
    readBody(statement, "endwith");
}

void Parser::readFilter(Statement& statement) {
    statement.kind = Filter;
    statement.expressions.push_back(filters(filter(node(Expression::Kind::Block))));
    readBody(statement, "endfilter");
}

Expression Parser::filters(Expression subject) {
    while (accept("|")) subject = filter(std::move(subject));
    return subject;
}

void Parser::readMacro(Statement& statement) {
    statement.kind = Macro;
    statement.name = expect(Token::Kind::Name, "a macro's name").spelling;
    readParameters(statement.signature);
    readMacroBody(statement, "endmacro");
}

void Parser::readCall(Statement& statement) {
    statement.kind = Call;
    statement.name = Text{"caller"};
    if (sees("(")) readParameters(statement.signature);
    statement.expressions.push_back(expression());
    if (statement.expressions[0].kind != Expression::Kind::Call) expected("a call");
    readMacroBody(statement, "endcall");
}

void Parser::readParameters(Signature& signature) {
    expect("(");
    while (!accept(")")) {
        if (!signature.parameters.empty()) expect(",");
        Parameter& parameter = signature.parameters.emplace_back(expect(Token::Kind::Name, "a parameter").spelling);
        if (accept("=")) parameter.fallback = expression();
    }
}

void Parser::readMacroBody(Statement& statement, std::string_view end) {
    const auto countOf = [&](std::string_view name) {
        const auto found = mentions().find(name);
        return found != mentions().end() ? found->second : 0;
    };
    const std::array before{countOf("varargs"), countOf("kwargs"), countOf("caller")};
    const bool wasInLoop = std::exchange(isInLoop_, false);
    readBody(statement, end);
    isInLoop_ = wasInLoop;

    Signature& signature = statement.signature;
    const auto takes = [&](std::string_view name, std::size_t earlier) {
        const auto isCalledSo = [&](const Parameter& parameter) { return parameter.name.view() == name; };
        return countOf(name) > earlier && std::ranges::none_of(signature.parameters, isCalledSo);
    };
    signature.takesVarargs = takes("varargs", before[0]);
    signature.takesKwargs = takes("kwargs", before[1]);
    signature.takesCaller = takes("caller", before[2]);
}

}  // namespace keel::jinja
