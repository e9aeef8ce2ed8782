#pragma once

#include <cstdint>
#include <functional>
#include <map>

#include "Chat/Jinja/Arguments.h"
#include "Chat/Jinja/Library.h"
#include "Chat/Jinja/Scope.h"
#include "Chat/Jinja/Syntax.h"

namespace keel::jinja {

/// One rendering of a template. Statements are in Interpreter.cpp, and expressions in Evaluation.cpp.
class Interpreter {
public:
    explicit Interpreter(const Dict& variables) noexcept : variables_(variables) {}
    Interpreter(const Interpreter&) = delete;
    Interpreter& operator=(const Interpreter&) = delete;
    ~Interpreter();

    Text run(const Body& body);

private:
    class Macro;
    enum class Flow : std::uint8_t { Next, Break, Continue };

    Flow execute(const Body& body, Scope& scope, Text& out);
    Flow execute(const Statement& statement, Scope& scope, Text& out);
    Flow executeIf(const Statement& statement, Scope& scope, Text& out);
    Flow executeFor(const Statement& statement, const Value& items, int level, const Scope& scope, Text& out);
    Flow executeWith(const Statement& statement, const Scope& scope, Text& out);
    Flow executeBlock(const Statement& statement, Scope& scope, Text& out);
    void executeCall(const Statement& statement, const Scope& scope, Text& out);
    Text callMacro(const Statement& macro, const Scope& home, const Arguments& arguments);
    void assign(const Expression& target, Value value, Scope& scope);

    Value evaluate(const Expression& expression, const Scope& scope);
    Value lookUp(const Text& name, const Scope& scope) const;
    Value evaluateSequence(const Expression& expression, const Scope& scope);
    Value evaluateDict(const Expression& expression, const Scope& scope);
    Value evaluateUnary(const Expression& expression, const Scope& scope);
    Value evaluateBinary(const Expression& expression, const Scope& scope);
    Value evaluateSlice(const Expression& expression, const Scope& scope);
    Value evaluateComparison(const Expression& expression, const Scope& scope);
    /// Of a function, a filter or a test. A `call` tag passes its body as `caller`.
    Value evaluateCall(const Expression& call, const Scope& scope, const Value* caller = nullptr);
    void addArgument(Arguments& arguments, const Expression& argument, const Scope& scope);

    const Dict& variables_;
    int line_ = 0;
    Text block_;  ///< What a Block stands for.
    /// Namespaces that have been assigned a container. They could form a cycle, or a chain too long to destroy by
    /// recursion, so they are kept until the end and then emptied one by one.
    std::map<Namespace*, Value, std::less<>, Metered<std::pair<Namespace* const, Value>>> linked_;
};

}  // namespace keel::jinja
