#pragma once

#include <cstdint>

#include "Chat/Jinja/Value.h"

namespace keel::jinja {

enum class Operator : std::uint8_t {
    Add,
    Subtract,
    Multiply,
    Divide,
    FloorDivide,
    Modulo,
    Power,
    Concatenate,
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    In,
    NotIn,
};

Value operate(Operator operation, const Value& left, const Value& right);
Value negated(const Value& value);
/// Python's int(number).
Value truncated(double number);

}  // namespace keel::jinja
