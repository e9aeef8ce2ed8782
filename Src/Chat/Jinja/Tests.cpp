// What may follow `is`.
#include <cstdint>

#include "Chat/Jinja/Access.h"
#include "Chat/Jinja/Library.h"
#include "Chat/Jinja/Operators.h"
#include "Chat/Jinja/Printing.h"

namespace keel::jinja {
namespace {

using enum Operator;

template <class... Types>
bool isOneOf(const Value& subject) {
    return (subject.is<Types>() || ...);
}

bool isDefined(const Value& subject) {
    return !subject.is<Undefined>();
}

template <bool Wanted>
bool isExactly(const Value& subject) {
    return subject.is<bool>() && subject.isTrue() == Wanted;
}

bool isMapping(const Value& subject) {
    return subject.asDict() != nullptr;
}

/// It has a length and items.
bool isSequence(const Value& subject) {
    return subject.asSequence() != nullptr ? subject.asSequence()->isIndexable() : isIterable(subject);
}

bool isCallable(const Value& subject) {
    return subject.asObject() != nullptr ? subject.asObject()->isCallable() : subject.is<Undefined>();
}

template <int Remainder>
bool hasParity(const Value& subject) {
    return areEqual(operate(Modulo, subject, 2), Remainder);
}

template <bool Upper>
Value isInCase(const Value& subject, const Arguments& arguments) {
    return findStringMethod(Upper ? "isupper" : "islower")(str(subject), arguments);
}

template <auto Find>
bool namesOne(const Value& subject) {
    return subject.asText() != nullptr && Find(subject.text().view()) != nullptr;
}

template <Operator Comparison>
Value compares(const Value& subject, const Arguments& arguments) {
    const auto [other] = arguments.bind(Comparison == In ? "seq" : "other");
    return operate(Comparison, subject, *other);
}

Value isDivisible(const Value& subject, const Arguments& arguments) {
    const auto [divisor] = arguments.bind("num");
    return areEqual(operate(Modulo, subject, *divisor), 0);
}

/// Containers by identity. Python leaves it open whether equal numbers or strings are the same, and here they are.
Value isSame(const Value& subject, const Arguments& arguments) {
    const auto [other] = arguments.bind("other");
    return isDefined(subject) && subject.typeName() == other->typeName() && subject.asDict() == other->asDict() &&
           subject.asSequence() == other->asSequence() && areEqual(subject, *other);
}

constexpr NamedBuiltin tests[] = {
    {"!=", compares<NotEqual>},
    {"<", compares<Less>},
    {"<=", compares<LessOrEqual>},
    {"==", compares<Equal>},
    {">", compares<Greater>},
    {">=", compares<GreaterOrEqual>},
    {"boolean", plain<isOneOf<bool>>},
    {"callable", plain<isCallable>},
    {"defined", plain<isDefined>},
    {"divisibleby", isDivisible},
    {"eq", compares<Equal>},
    {"equalto", compares<Equal>},
    {"escaped", plain<isOneOf<Markup>>},
    {"even", plain<hasParity<0>>},
    {"false", plain<isExactly<false>>},
    {"filter", plain<namesOne<findFilter>>},
    {"float", plain<isOneOf<double>>},
    {"ge", compares<GreaterOrEqual>},
    {"greaterthan", compares<Greater>},
    {"gt", compares<Greater>},
    {"in", compares<In>},
    {"integer", plain<isOneOf<std::int64_t, HugeInteger>>},
    {"iterable", plain<isIterable>},
    {"le", compares<LessOrEqual>},
    {"lessthan", compares<Less>},
    {"lower", isInCase<false>},
    {"lt", compares<Less>},
    {"mapping", plain<isMapping>},
    {"ne", compares<NotEqual>},
    {"none", plain<isOneOf<None>>},
    {"number", plain<isOneOf<bool, std::int64_t, HugeInteger, double>>},
    {"odd", plain<hasParity<1>>},
    {"sameas", isSame},
    {"sequence", plain<isSequence>},
    {"string", plain<isOneOf<Text, Markup>>},
    {"test", plain<namesOne<findTest>>},
    {"true", plain<isExactly<true>>},
    {"undefined", plain<isOneOf<Undefined>>},
    {"upper", isInCase<true>},
};

}  // namespace

Builtin findTest(std::string_view name) noexcept {
    return findIn(tests, name);
}

}  // namespace keel::jinja
