#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "Formats/JsonValue.h"

namespace keel::formats {

template <class T, std::size_t Size>
using Choices = std::array<std::pair<std::string_view, T>, Size>;

/// The entry of a table that a string names.
template <class T, std::size_t Size>
T choose(const JsonValue& choice, std::optional<std::string_view> fallback, const Choices<T, Size>& table) {
    std::string known;
    for (const auto& [name, value] : table) {
        if (name == choice.text(fallback)) return value;
        known.append(known.empty() ? "" : ", ").append(name);
    }
    choice.unsupported("it has " + known);
}

}  // namespace keel::formats
