/// A parsed template.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "Chat/Jinja/Library.h"
#include "Chat/Jinja/Operators.h"
#include "Chat/Jinja/Value.h"

namespace keel::jinja {

struct Expression {
    /// Each comment gives the operands.
    enum class Kind : std::uint8_t {
        Constant,
        Variable,
        Block,        ///< What the body of a `set` or `filter` tag has rendered.
        List,         ///< The items.
        Tuple,        ///< The items.
        Dict,         ///< Keys and values in turn.
        Attribute,    ///< The object.
        Item,         ///< The object and the key.
        Slice,        ///< The object, start, stop and step.
        Call,         ///< The function, and its arguments.
        Filter,       ///< The subject, and the arguments.
        Test,         ///< The subject, and the arguments.
        Named,        ///< An argument's value.
        Spread,       ///< What follows * in a call.
        SpreadNamed,  ///< What follows **.
        Not,
        Negative,
        Positive,
        And,
        Or,
        Binary,
        Comparison,   ///< The first value, and then a Comparand for each link of `a < b <= c`.
        Comparand,    ///< The value to the right of its operator.
        Conditional,  ///< The condition, the value if it holds, and the value otherwise.
    };

    Kind kind = Kind::Constant;
    int line = 0;
    std::vector<Expression> operands;
    Text name;  ///< Of a variable, attribute, filter, test or argument.
    Value constant;
    Operator operation = Operator::Add;
    Builtin builtin = nullptr;  ///< The filter or test. One that is lacking is an error only once it is reached.
    int height = 1;
};

struct Statement;
using Body = std::vector<Statement>;

struct Parameter {
    Text name;
    std::optional<Expression> fallback;
};

struct Signature {
    std::vector<Parameter> parameters;
    // A macro takes each of these only if its body mentions it.
    bool takesVarargs = false;
    bool takesKwargs = false;
    bool takesCaller = false;
};

struct Statement {
    /// Each comment gives the expressions, and then the bodies.
    enum class Kind : std::uint8_t {
        Output,    ///< What to print.
        If,        ///< The conditions. A body for each, and one for `else`.
        For,       ///< The target, the items, and perhaps a condition. The body, and one for `else`.
        Set,       ///< The target and the value.
        SetBlock,  ///< The target, and filters around a Block. The body.
        Filter,    ///< Filters around a Block. The body.
        With,      ///< Targets and values in turn. The body.
        Macro,     ///< None. The body.
        Call,      ///< The call. The body of `caller`.
        Break,
        Continue,
    };

    Kind kind = Kind::Output;
    int line = 0;
    std::vector<Expression> expressions;
    std::vector<Body> bodies;
    Text name;            ///< Of a macro.
    Signature signature;  ///< Of a macro, or of `caller`.
    bool isRecursive = false;
};

}  // namespace keel::jinja
