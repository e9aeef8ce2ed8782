/// The filters, tests, methods and functions that are built in.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "Chat/Jinja/Arguments.h"
#include "Chat/Jinja/Value.h"

namespace keel::jinja {

/// A filter, a test or a method.
using Builtin = Value (*)(const Value& subject, const Arguments& arguments);

struct NamedBuiltin {
    std::string_view name;
    Builtin function;
};

inline Builtin findIn(std::span<const NamedBuiltin> table, std::string_view name) noexcept {
    const auto found = std::ranges::find(table, name, &NamedBuiltin::name);
    return found != table.end() ? found->function : nullptr;
}

/// For a function that takes nothing but its subject.
template <auto Function>
Value plain(const Value& subject, const Arguments& arguments) {
    arguments.bind();
    return Function(subject);
}

// Each of these is empty if there is none of that name.

Builtin findTextFilter(std::string_view name) noexcept;
Builtin findNumberFilter(std::string_view name) noexcept;
Builtin findCollectionFilter(std::string_view name) noexcept;
Builtin findFilter(std::string_view name) noexcept;
Builtin findTest(std::string_view name) noexcept;
Builtin findStringMethod(std::string_view name) noexcept;
/// Bound to its subject.
std::optional<Value> findMethod(const Value& subject, const Text& name);
std::optional<Value> findGlobal(std::string_view name);

// These refuse one that is lacking, by name.

Builtin filterCalled(std::string_view name);
Builtin testCalled(std::string_view name);

/// A function, as a value that calls it with this subject.
Value bound(Builtin function, Value subject = {});
/// A strftime_now for which the local time is always this long after the start of 1970.
Value stoppedClock(std::int64_t localSeconds);

/// The only thing that a template can assign to from inside a loop.
class Namespace final : public Object {
public:
    explicit Namespace(Dict attributes);

    std::string_view typeName() const noexcept override { return "Namespace"; }
    std::optional<Value> attribute(std::string_view name) override;
    Text describe() override;

    void set(const Text& name, Value value);
    void clear() noexcept { attributes_ = {}; }

private:
    Dict attributes_;
};

}  // namespace keel::jinja
