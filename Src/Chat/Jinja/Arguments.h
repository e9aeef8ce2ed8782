#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

#include "Chat/Jinja/Value.h"

namespace keel::jinja {

/// A parameter of a built-in function, and what was passed for it, if anything.
struct Argument {
    /// Raises if nothing was passed.
    const Value& operator*() const;
    const Value* operator->() const { return &**this; }

    /// Passed, and not None.
    bool isGiven() const noexcept { return value != nullptr && !value->is<None>(); }
    bool isTrue() const { return value != nullptr && value->isTrue(); }
    Value orElse(const Value& fallback) const { return value != nullptr ? *value : fallback; }
    std::int64_t integerOr(std::int64_t fallback) const { return isGiven() ? value->integer() : fallback; }

    std::string_view name;
    const Value* value = nullptr;
};

struct Arguments {
    /// Matches them to these parameters, and raises if any is left over.
    template <class... Names>
    std::array<Argument, sizeof...(Names)> bind(Names... names) const {
        std::array<Argument, sizeof...(Names)> parameters{Argument{names}...};
        bindTo(parameters);
        return parameters;
    }
    void bindTo(std::span<Argument> parameters) const;
    /// All but the first few positional ones.
    Arguments after(std::size_t count) const;

    Values positional;
    Dict named;
};

}  // namespace keel::jinja
