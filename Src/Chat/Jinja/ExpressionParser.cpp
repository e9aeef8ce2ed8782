#include "Chat/Jinja/ExpressionParser.h"

#include <algorithm>
#include <utility>

#include "Chat/Jinja/Error.h"

namespace keel::jinja {
namespace {

using enum Expression::Kind;

struct Spelling {
    std::string_view symbol;
    Operator operation;
    std::size_t precedence = 0;
};

constexpr Spelling comparisons[] = {
    {"==", Operator::Equal},  {"!=", Operator::NotEqual},       {"<", Operator::Less}, {"<=", Operator::LessOrEqual},
    {">", Operator::Greater}, {">=", Operator::GreaterOrEqual}, {"in", Operator::In},
};

constexpr Spelling arithmetic[] = {
    {"+", Operator::Add, 0},      {"-", Operator::Subtract, 0}, {"~", Operator::Concatenate, 1},
    {"*", Operator::Multiply, 2}, {"/", Operator::Divide, 2},   {"//", Operator::FloorDivide, 2},
    {"%", Operator::Modulo, 2},   {"**", Operator::Power, 3},
};

void append(Expression& parent, Expression operand) {
    parent.height = std::max(parent.height, operand.height + 1);
    requireShallow(parent.height);
    parent.operands.push_back(std::move(operand));
}

Expression constant(Value value, int line) {
    return {.line = line, .constant = std::move(value)};
}

}  // namespace

template <class... Operands>
Expression ExpressionParser::node(Expression::Kind kind, Expression first, Operands... others) const {
    Expression parent{.kind = kind, .line = first.line};
    append(parent, std::move(first));
    (append(parent, std::move(others)), ...);
    return parent;
}

template <class Read>
void ExpressionParser::readUntil(std::string_view closer, Read readOne) {
    while (!accept(closer)) {
        readOne();
        if (!sees(closer)) expect(",");
    }
}

Expression ExpressionParser::tuple(bool takesIf) {
    const auto item = [&] { return takesIf ? expression() : disjunction(); };
    Expression first = item();
    if (!sees(",")) return first;
    Expression items = node(Tuple, std::move(first));
    while (accept(",") && !sees(")") && !sees("recursive") && peek().kind != Token::Kind::CloseOutput &&
           peek().kind != Token::Kind::CloseTag) {
        append(items, item());
    }
    return items;
}

Expression ExpressionParser::target() {
    const Level level{*this};
    const auto one = [&] {
        if (accept("(")) {
            Expression inner = target();
            expect(")");
            return inner;
        }
        Expression variable = name();
        if (variable.kind != Variable) raise("a constant cannot be assigned to");
        if (!accept(".")) return variable;
        Expression attribute = node(Attribute, std::move(variable));
        attribute.name = expect(Token::Kind::Name, "a name").spelling;
        return attribute;
    };
    Expression first = one();
    if (!sees(",")) return first;
    Expression targets = node(Tuple, std::move(first));
    while (accept(",") && !sees(")") && !sees("in")) append(targets, one());
    return targets;
}

Expression ExpressionParser::expression() {
    const Level level{*this};
    Expression value = disjunction();
    while (accept("if")) {
        Expression condition = disjunction();
        Expression otherwise = accept("else") ? expression() : node(Constant);
        value = node(Conditional, std::move(condition), std::move(value), std::move(otherwise));
    }
    return value;
}

Expression ExpressionParser::disjunction() {
    Expression left = conjunction();
    while (accept("or")) left = node(Or, std::move(left), conjunction());
    return left;
}

Expression ExpressionParser::conjunction() {
    Expression left = negation();
    while (accept("and")) left = node(And, std::move(left), negation());
    return left;
}

Expression ExpressionParser::negation() {
    if (!accept("not")) return comparison();
    const Level level{*this};
    return node(Not, negation());
}

Expression ExpressionParser::comparison() {
    Expression chain = node(Comparison, binary(0));
    while (true) {
        const bool isNegated = sees("not") && sees("in", 1) && accept("not");
        const auto* const found =
            std::ranges::find_if(comparisons, [&](const auto& one) { return accept(one.symbol); });
        if (found == std::end(comparisons)) break;
        Expression link = node(Comparand, binary(0));
        link.operation = isNegated ? Operator::NotIn : found->operation;
        append(chain, std::move(link));
    }
    if (chain.operands.size() == 1) return std::move(chain.operands[0]);
    return chain;
}

Expression ExpressionParser::binary(std::size_t precedence) {
    Expression left = filtered();
    while (true) {
        const auto* const found = std::ranges::find_if(
            arithmetic, [&](const Spelling& one) { return one.precedence >= precedence && accept(one.symbol); });
        if (found == std::end(arithmetic)) return left;
        left = node(Binary, std::move(left), binary(found->precedence + 1));
        left.operation = found->operation;
    }
}

Expression ExpressionParser::filtered() {
    Expression value = unary();
    while (true) {
        if (accept("|")) {
            value = filter(std::move(value));
        } else if (accept("is")) {
            value = accept("not") ? node(Not, test(std::move(value))) : test(std::move(value));
        } else if (sees("(")) {
            value = node(Call, std::move(value));
            readArguments(value);
        } else {
            return value;
        }
    }
}

Expression ExpressionParser::unary() {
    if (!sees("-") && !sees("+")) return postfix(primary());
    const Level level{*this};
    const Expression::Kind sign = next().spelling.view() == "-" ? Negative : Positive;
    return node(sign, unary());
}

Expression ExpressionParser::primary() {
    if (peek().kind == Token::Kind::Name) return name();
    if (peek().kind == Token::Kind::Literal) {
        const Token& first = next();
        if (!first.value.is<Text>()) return constant(first.value, first.line);
        std::string joined{first.value.text().view()};
        while (peek().value.is<Text>()) joined += next().value.text().view();
        return constant(Text{joined}, first.line);
    }
    Expression value = node(Tuple);
    if (accept("(")) {
        if (!sees(")")) value = tuple();
        expect(")");
    } else if (accept("[")) {
        value.kind = List;
        readUntil("]", [&] { append(value, expression()); });
    } else if (accept("{")) {
        value.kind = Expression::Kind::Dict;
        readUntil("}", [&] {
            append(value, expression());
            expect(":");
            append(value, expression());
        });
    } else {
        expected("an expression");
    }
    return value;
}

Expression ExpressionParser::name() {
    const Token& token = expect(Token::Kind::Name, "a name");
    const std::string_view word = token.spelling.view();
    if (word == "true" || word == "True") return constant(true, token.line);
    if (word == "false" || word == "False") return constant(false, token.line);
    if (word == "none" || word == "None") return constant(None{}, token.line);
    ++mentions_[std::string{word}];
    return {.kind = Variable, .line = token.line, .name = token.spelling};
}

Expression ExpressionParser::postfix(Expression subject) {
    while (true) {
        if (sees("(")) {
            subject = node(Call, std::move(subject));
            readArguments(subject);
        } else if (accept("[")) {
            subject = subscript(std::move(subject));
            expect("]");
        } else if (!accept(".")) {
            return subject;
        } else if (peek().value.is<std::int64_t>()) {
            subject = node(Item, std::move(subject), primary());
        } else {
            subject = node(Attribute, std::move(subject));
            subject.name = expect(Token::Kind::Name, "a name").spelling;
        }
    }
}

Expression ExpressionParser::subscript(Expression subject) {
    const auto bound = [&] { return sees(":") || sees("]") ? constant(None{}, peek().line) : expression(); };
    Expression start = sees(":") ? bound() : tuple();
    if (!accept(":")) return node(Item, std::move(subject), std::move(start));
    Expression stop = bound();
    Expression step = accept(":") ? bound() : constant(None{}, peek().line);
    return node(Slice, std::move(subject), std::move(start), std::move(stop), std::move(step));
}

Expression ExpressionParser::filter(Expression subject) {
    Expression call = node(Filter, std::move(subject));
    call.line = peek().line;
    call.name = expect(Token::Kind::Name, "a filter").spelling;
    call.builtin = findFilter(call.name.view());
    if (sees("(")) readArguments(call);
    return call;
}

Expression ExpressionParser::test(Expression subject) {
    Expression call = node(Test, std::move(subject));
    call.line = peek().line;
    call.name = expect(Token::Kind::Name, "a test").spelling;
    call.builtin = findTest(call.name.view());
    const bool seesName = peek().kind == Token::Kind::Name && !sees("else") && !sees("or") && !sees("and");
    if (sees("(")) {
        readArguments(call);
    } else if (seesName || peek().kind == Token::Kind::Literal || sees("[") || sees("{")) {
        append(call, postfix(primary()));  // One argument needs no brackets.
    }
    return call;
}

void ExpressionParser::readArguments(Expression& call) {
    expect("(");
    readUntil(")", [&] {
        if (accept("*")) return append(call, node(Spread, expression()));
        if (accept("**")) return append(call, node(SpreadNamed, expression()));
        if (peek().kind != Token::Kind::Name || !sees("=", 1)) return append(call, expression());
        const Text keyword = next().spelling;
        next();
        Expression argument = node(Named, expression());
        argument.name = keyword;
        append(call, std::move(argument));
    });
}

}  // namespace keel::jinja
