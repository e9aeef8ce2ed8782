#include "Chat/Jinja/Operators.h"

#include <array>
#include <cmath>

#include "Chat/Jinja/Access.h"
#include "Chat/Jinja/Error.h"
#include "Chat/Jinja/Printing.h"
#include "Chat/Jinja/Strings.h"

namespace keel::jinja {
namespace {

using enum Operator;

[[noreturn]] void overflow() {
    lacks("integers of more than 64 bits");
}

std::int64_t product(std::int64_t left, std::int64_t right) {
    std::int64_t result = 0;
    if (__builtin_mul_overflow(left, right, &result)) overflow();
    return result;
}

std::int64_t power(std::int64_t base, std::int64_t exponent) {
    if (exponent == 0) return 1;
    Budget::spend();
    const std::int64_t root = power(base, exponent / 2);
    return product(product(root, root), exponent % 2 == 0 ? 1 : base);
}

/// Python rounds a quotient down, so a remainder has the divisor's sign.
template <class T>
bool needsFlooring(T remainder, T divisor) {
    return remainder != 0 && (remainder < 0) != (divisor < 0);
}

std::int64_t onIntegers(Operator operation, std::int64_t left, std::int64_t right) {
    std::int64_t result = 0;
    switch (operation) {
        case Add:
            if (__builtin_add_overflow(left, right, &result)) overflow();
            return result;
        case Subtract:
            if (__builtin_sub_overflow(left, right, &result)) overflow();
            return result;
        case Multiply: return product(left, right);
        case Power: return power(left, right);
        case FloorDivide:
            return right == -1 ? product(left, -1) : left / right - (needsFlooring(left % right, right) ? 1 : 0);
        default: return right == -1 ? 0 : left % right + (needsFlooring(left % right, right) ? right : 0);
    }
}

double onFloats(Operator operation, double left, double right) {
    switch (operation) {
        case Add: return left + right;
        case Subtract: return left - right;
        case Multiply: return left * right;
        case Divide: return left / right;
        case Power: {
            const double result = std::pow(left, right);
            if (!std::isfinite(result) && std::isfinite(left) && std::isfinite(right))
                raise("the power is out of range");
            return result;
        }
        default: break;
    }
    Budget::spend(32);  // fmod is slow for numbers that are far apart.
    const double remainder = std::fmod(left, right);
    const bool floors = needsFlooring(remainder, right);
    if (operation == FloorDivide) return std::round((left - remainder) / right - (floors ? 1 : 0));
    return std::copysign(floors ? remainder + right : remainder, right);
}

Value onNumbers(Operator operation, const Value& left, const Value& right) {
    const bool divides = operation == Divide || operation == FloorDivide || operation == Modulo;
    if (divides && right.number() == 0) raise("division by zero");
    const bool isReal =
        left.is<double>() || right.is<double>() || operation == Divide || (operation == Power && right.number() < 0);
    if (isReal) return onFloats(operation, left.number(), right.number());
    return onIntegers(operation, left.integer(), right.integer());
}

bool isListOrTuple(const Value& value) {
    return value.isA(SequenceKind::List) || value.isA(SequenceKind::Tuple);
}

std::optional<Value> joined(const Value& left, const Value& right) {
    if (left.is<Text>() && right.is<Text>()) return left.text() + right.text();
    if (left.asText() != nullptr && right.asText() != nullptr) return Markup{escaped(left).text + escaped(right).text};
    if (!isListOrTuple(left) || !right.isA(left.asSequence()->kind)) return std::nullopt;
    const Values& first = left.asSequence()->items;
    const Values& second = right.asSequence()->items;
    Values items;
    items.reserve(first.size() + second.size());
    items.insert(items.end(), first.begin(), first.end());
    items.insert(items.end(), second.begin(), second.end());
    return Value{std::move(items), left.asSequence()->kind};
}

std::optional<Value> repeated(const Value& value, std::int64_t times) {
    if (value.asText() != nullptr) return likeString(value, repeat(value.text(), times));
    if (!isListOrTuple(value)) return std::nullopt;
    const Values& once = value.asSequence()->items;
    Values items;
    for (; times > 0 && !once.empty(); --times) items.insert(items.end(), once.begin(), once.end());
    return Value{std::move(items), value.asSequence()->kind};
}

Value calculate(Operator operation, const Value& left, const Value& right) {
    if (left.asNumber() && right.asNumber()) return onNumbers(operation, left, right);
    std::optional<Value> result;
    if (operation == Add) result = joined(left, right);
    if (operation == Multiply && right.asInteger()) result = repeated(left, right.integer());
    if (operation == Multiply && left.asInteger()) result = repeated(right, left.integer());
    if (operation == Modulo && left.asText() != nullptr) result = formatWithPercent(left.text(), right);
    if (result) return *std::move(result);

    left.requireDefined();
    right.requireDefined();
    static constexpr std::array symbols{"+", "-", "*", "/", "//", "%", "**"};
    raise("'{}' does not work on {} and {}", symbols.at(static_cast<std::size_t>(operation)), left.typeName(),
          right.typeName());
}

}  // namespace

Value operate(Operator operation, const Value& left, const Value& right) {
    switch (operation) {
        case Concatenate: return str(left) + str(right);
        case Equal: return areEqual(left, right);
        case NotEqual: return !areEqual(left, right);
        case Less: return isLess(left, right);
        case LessOrEqual: return isLess(left, right) || areEqual(left, right);
        case Greater: return operate(Less, right, left);
        case GreaterOrEqual: return operate(LessOrEqual, right, left);
        case In: return contains(right, left);
        case NotIn: return !contains(right, left);
        default: return calculate(operation, left, right);
    }
}

Value negated(const Value& value) {
    return value.is<double>() ? Value{-value.number()} : Value{product(value.integer(), -1)};
}

Value truncated(double number) {
    if (!std::isfinite(number)) raise("{} is not an integer", reprOfFloat(number));
    if (std::abs(number) >= 0x1p63) overflow();
    return static_cast<std::int64_t>(number);
}

}  // namespace keel::jinja
