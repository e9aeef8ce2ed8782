#include "Chat/Jinja/Interpreter.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "Chat/Jinja/Access.h"
#include "Chat/Jinja/Error.h"
#include "Chat/Jinja/Loop.h"
#include "Chat/Jinja/Printing.h"
#include "Formats/Support/File.h"

namespace keel::jinja {

class Interpreter::Macro final : public Object {
public:
    Macro(Interpreter& interpreter, const Statement& definition, const Scope& home)
        : interpreter_(interpreter), definition_(definition), home_(home.handle()) {}

    std::string_view typeName() const noexcept override { return "Macro"; }
    std::optional<Value> attribute(std::string_view name) override {
        return name == "name" ? std::optional<Value>{definition_.name} : std::nullopt;
    }
    Text describe() override { return Text{"<Macro "} + repr(definition_.name) + Text{">"}; }
    bool isCallable() const noexcept override { return true; }
    Value call(const Arguments& arguments) override {
        const auto home = home_.lock();
        if (!home) lacks("calling a macro after the end of the block that defines it");
        return interpreter_.callMacro(definition_, **home, arguments);
    }

private:
    Interpreter& interpreter_;
    const Statement& definition_;
    std::weak_ptr<const Scope* const> home_;
};

Interpreter::~Interpreter() {
    for (const auto& [space, owner] : linked_) space->clear();
}

Text Interpreter::run(const Body& body) {
    try {
        Scope scope;
        Text out;
        execute(body, scope, out);
        return out;
    } catch (Error& error) {
        error.line = line_;
        throw;
    }
}

Interpreter::Flow Interpreter::execute(const Body& body, Scope& scope, Text& out) {
    for (const Statement& statement : body) {
        if (const Flow flow = execute(statement, scope, out); flow != Flow::Next) return flow;
    }
    return Flow::Next;
}

Interpreter::Flow Interpreter::execute(const Statement& statement, Scope& scope, Text& out) {
    using Kind = Statement::Kind;
    const Budget::Level level;
    line_ = statement.line;
    const std::vector<Expression>& expressions = statement.expressions;
    switch (statement.kind) {
        case Kind::Output: out += str(evaluate(expressions[0], scope)); break;
        case Kind::If: return executeIf(statement, scope, out);
        case Kind::For: return executeFor(statement, evaluate(expressions[1], scope), 0, scope, out);
        case Kind::Set: assign(expressions[0], evaluate(expressions[1], scope), scope); break;
        case Kind::SetBlock:
        case Kind::Filter: return executeBlock(statement, scope, out);
        case Kind::With: return executeWith(statement, scope, out);
        case Kind::Macro: scope.set(statement.name.view(), make<Macro>(*this, statement, scope)); break;
        case Kind::Call: executeCall(statement, scope, out); break;
        case Kind::Break: return Flow::Break;
        case Kind::Continue: return Flow::Continue;
    }
    return Flow::Next;
}

Interpreter::Flow Interpreter::executeIf(const Statement& statement, Scope& scope, Text& out) {
    std::size_t branch = 0;
    while (branch < statement.expressions.size() && !evaluate(statement.expressions[branch], scope).isTrue()) ++branch;
    return execute(statement.bodies[branch], scope, out);
}

Interpreter::Flow Interpreter::executeFor(const Statement& statement, const Value& items, int level, const Scope& scope,
                                          Text& out) {
    const Expression& target = statement.expressions[0];
    Loop::Condition condition;
    if (statement.expressions.size() > 2) {
        condition = [&](const Value& item) {
            Scope inner{&scope};
            assign(target, item, inner);
            return evaluate(statement.expressions[2], inner).isTrue();
        };
    }
    Loop::Recursion recursion;
    if (statement.isRecursive) {
        recursion = [&](const Value& children) {
            Text nested;
            executeFor(statement, children, level + 1, scope, nested);
            return nested;
        };
    }
    const bool isList = items.asSequence() != nullptr && items.asSequence()->isIndexable();
    const auto loop =
        make<Loop>(isList ? items : Value{itemsOf(items)}, std::move(condition), std::move(recursion), level);
    const std::unique_ptr<Loop, decltype([](Loop* ended) { ended->finish(); })> finisher{loop.get()};

    bool hasCompletedTurn = false;  // Jinja runs `else` unless a turn has reached the end of the body.
    while (auto item = loop->next()) {
        Scope inner{&scope};
        assign(target, *std::move(item), inner);
        inner.set("loop", loop);
        const Flow flow = execute(statement.bodies[0], inner, out);
        if (flow == Flow::Break) break;
        hasCompletedTurn |= flow == Flow::Next;
    }
    Scope inner{&scope};
    return hasCompletedTurn ? Flow::Next : execute(statement.bodies[1], inner, out);
}

Interpreter::Flow Interpreter::executeWith(const Statement& statement, const Scope& scope, Text& out) {
    Scope inner{&scope};
    for (std::size_t i = 0; i < statement.expressions.size(); i += 2) {
        assign(statement.expressions[i], evaluate(statement.expressions[i + 1], scope), inner);
    }
    return execute(statement.bodies[0], inner, out);
}

Interpreter::Flow Interpreter::executeBlock(const Statement& statement, Scope& scope, Text& out) {
    Scope inner{&scope};
    Text block;
    if (const Flow flow = execute(statement.bodies[0], inner, block); flow != Flow::Next) return flow;
    block_ = std::move(block);
    Value value = evaluate(statement.expressions.back(), inner);
    if (statement.kind == Statement::Kind::Filter) {
        out += value.text();
    } else {
        assign(statement.expressions[0], std::move(value), scope);
    }
    return Flow::Next;
}

void Interpreter::executeCall(const Statement& statement, const Scope& scope, Text& out) {
    const Value caller = make<Macro>(*this, statement, scope);
    out += evaluateCall(statement.expressions[0], scope, &caller).text();
}

Text Interpreter::callMacro(const Statement& macro, const Scope& home, const Arguments& arguments) {
    const Budget::Level level;
    const auto& [parameters, takesVarargs, takesKwargs, takesCaller] = macro.signature;
    const Values& positional = arguments.positional;
    Scope scope{&home};
    for (std::size_t i = 0; i < parameters.size(); ++i) {
        const auto& [name, fallback] = parameters[i];
        const Value* const given = i < positional.size() ? &positional[i] : arguments.named.find(name.view());
        scope.set(name.view(), given != nullptr ? *given : fallback ? evaluate(*fallback, scope) : Undefined{name});
    }
    if (takesVarargs) {
        scope.set("varargs", {arguments.after(parameters.size()).positional, SequenceKind::Tuple});
    } else if (positional.size() > parameters.size()) {
        raise("the macro '{}' takes at most {} arguments", macro.name.view(), parameters.size());
    }

    const auto unfilled = std::span{parameters}.subspan(std::min(positional.size(), parameters.size()));
    Dict others;
    Value caller = Undefined{takesCaller ? Text{"caller"} : Text{}};
    for (const auto& [key, value] : arguments.named) {
        const std::string_view name = key.text().view();
        Budget::spend(unfilled.size());
        if (std::ranges::any_of(unfilled, [&](const Parameter& one) { return one.name.view() == name; })) continue;
        if (takesCaller && name == "caller") {
            caller = value;
        } else if (takesKwargs) {
            others.set(key, value);
        } else {
            raise("the macro '{}' takes no argument {}", macro.name.view(), formats::quote(name));
        }
    }
    if (takesKwargs) scope.set("kwargs", std::move(others));
    if (takesCaller) scope.set("caller", std::move(caller));

    const int line = line_;
    Text out;
    execute(macro.bodies[0], scope, out);
    line_ = line;
    return out;
}

void Interpreter::assign(const Expression& target, Value value, Scope& scope) {
    const Budget::Level level;
    if (target.kind == Expression::Kind::Variable) return scope.set(target.name.view(), std::move(value));
    if (target.kind == Expression::Kind::Tuple) {
        Values items = itemsOf(value);
        const std::size_t count = target.operands.size();
        if (items.size() != count) raise("expected {} values to unpack; found {}", count, items.size());
        for (std::size_t i = 0; i < count; ++i) assign(target.operands[i], std::move(items[i]), scope);
        return;
    }
    const Value owner = evaluate(target.operands[0], scope);
    auto* const space = dynamic_cast<Namespace*>(owner.asObject());
    if (space == nullptr) raise("only a namespace's attributes can be set, and this is {}", owner.typeName());
    if (value.depth() > 0) linked_.try_emplace(space, owner);
    space->set(target.name, std::move(value));
}

}  // namespace keel::jinja
