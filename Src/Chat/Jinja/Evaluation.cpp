// The interpreter's expressions. Each kind has a function of its own, which keeps the frames of a recursion small.
#include <span>
#include <utility>

#include "Chat/Jinja/Access.h"
#include "Chat/Jinja/Error.h"
#include "Chat/Jinja/Interpreter.h"
#include "Formats/Support/File.h"

namespace keel::jinja {
namespace {

using Kind = Expression::Kind;

void addNamed(Arguments& arguments, const Text& name, Value value) {
    if (arguments.named.find(name.view()) != nullptr) raise("the argument {} is repeated", formats::quote(name.view()));
    arguments.named.set(name, std::move(value));
}

}  // namespace

Value Interpreter::evaluate(const Expression& expression, const Scope& scope) {
    const Budget::Level level;
    line_ = expression.line;
    const std::vector<Expression>& operands = expression.operands;
    switch (expression.kind) {
        case Kind::Constant: return expression.constant;
        case Kind::Variable: return lookUp(expression.name, scope);
        case Kind::Block: return std::exchange(block_, {});
        case Kind::List:
        case Kind::Tuple: return evaluateSequence(expression, scope);
        case Kind::Dict: return evaluateDict(expression, scope);
        case Kind::Slice: return evaluateSlice(expression, scope);
        case Kind::Call:
        case Kind::Filter:
        case Kind::Test: return evaluateCall(expression, scope);
        case Kind::Item:
        case Kind::And:
        case Kind::Or:
        case Kind::Binary: return evaluateBinary(expression, scope);
        case Kind::Comparison: return evaluateComparison(expression, scope);
        case Kind::Conditional: return evaluate(operands[evaluate(operands[0], scope).isTrue() ? 1 : 2], scope);
        default: return evaluateUnary(expression, scope);
    }
}

Value Interpreter::lookUp(const Text& name, const Scope& scope) const {
    if (const Value* const local = scope.find(name.view())) return *local;
    if (const Value* const given = variables_.find(name.view())) return *given;
    return findGlobal(name.view()).value_or(Undefined{name});
}

Value Interpreter::evaluateSequence(const Expression& expression, const Scope& scope) {
    Values items;
    items.reserve(expression.operands.size());
    for (const Expression& item : expression.operands) items.push_back(evaluate(item, scope));
    return {std::move(items), expression.kind == Kind::List ? SequenceKind::List : SequenceKind::Tuple};
}

Value Interpreter::evaluateDict(const Expression& expression, const Scope& scope) {
    Dict dict;
    for (std::size_t i = 0; i < expression.operands.size(); i += 2) {
        Value key = evaluate(expression.operands[i], scope);
        dict.set(std::move(key), evaluate(expression.operands[i + 1], scope));
    }
    return dict;
}

Value Interpreter::evaluateUnary(const Expression& expression, const Scope& scope) {
    Value value = evaluate(expression.operands[0], scope);
    switch (expression.kind) {
        case Kind::Attribute: return attributeOf(value, expression.name);
        case Kind::Not: return !value.isTrue();
        case Kind::Negative: return negated(value);
        case Kind::Positive: return operate(Operator::Multiply, value.is<double>() ? value : value.integer(), 1);
        default: return value;  // The wrapper of an argument or a comparand.
    }
}

Value Interpreter::evaluateBinary(const Expression& expression, const Scope& scope) {
    Value left = evaluate(expression.operands[0], scope);
    const bool isLogical = expression.kind == Kind::And || expression.kind == Kind::Or;
    if (isLogical && left.isTrue() == (expression.kind == Kind::Or)) return left;
    Value right = evaluate(expression.operands[1], scope);
    if (isLogical) return right;
    return expression.kind == Kind::Item ? itemOf(left, right) : operate(expression.operation, left, right);
}

Value Interpreter::evaluateSlice(const Expression& expression, const Scope& scope) {
    Values parts;
    for (const Expression& part : expression.operands) parts.push_back(evaluate(part, scope));
    return sliceOf(parts[0], parts[1], parts[2], parts[3]);
}

Value Interpreter::evaluateComparison(const Expression& expression, const Scope& scope) {
    Value left = evaluate(expression.operands[0], scope);
    for (const Expression& link : std::span{expression.operands}.subspan(1)) {
        Value right = evaluate(link.operands[0], scope);
        if (!operate(link.operation, left, right).isTrue()) return false;
        left = std::move(right);
    }
    return true;
}

Value Interpreter::evaluateCall(const Expression& call, const Scope& scope, const Value* caller) {
    const Value subject = evaluate(call.operands[0], scope);
    Arguments arguments;
    for (const Expression& argument : std::span{call.operands}.subspan(1)) addArgument(arguments, argument, scope);
    if (caller != nullptr) addNamed(arguments, Text{"caller"}, *caller);
    line_ = call.line;

    if (call.builtin != nullptr) return call.builtin(subject, arguments);
    if (call.kind == Kind::Filter) return filterCalled(call.name.view())(subject, arguments);
    if (call.kind == Kind::Test) return testCalled(call.name.view())(subject, arguments);
    subject.requireDefined();
    if (subject.asObject() == nullptr) raise("{} cannot be called", subject.typeName());
    return subject.asObject()->call(arguments);
}

void Interpreter::addArgument(Arguments& arguments, const Expression& argument, const Scope& scope) {
    Value value = evaluate(argument, scope);
    if (argument.kind == Kind::Named) {
        addNamed(arguments, argument.name, std::move(value));
    } else if (argument.kind == Kind::Spread) {
        for (Value& item : itemsOf(value)) arguments.positional.push_back(std::move(item));
    } else if (argument.kind == Kind::SpreadNamed) {
        for (const auto& [name, item] : value.dict()) addNamed(arguments, name.text(), item);
    } else {
        arguments.positional.push_back(std::move(value));
    }
}

}  // namespace keel::jinja
