/// Settings that the configurations of several families share.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "Compute/LayerOptions.h"
#include "Formats/Config/Limits.h"
#include "Formats/Support/Json.h"

namespace keel::formats {

template <class T, std::size_t Size>
using Choices = std::array<std::pair<std::string_view, T>, Size>;

/// The entry of a table that a string names.
template <class T, std::size_t Size>
T choose(const Json& choice, std::optional<std::string_view> fallback, const Choices<T, Size>& table) {
    std::string known;
    for (const auto& [name, value] : table) {
        if (name == choice.text(fallback)) return value;
        known.append(known.empty() ? "" : ", ").append(name);
    }
    choice.refuse("it has " + known);
}

int readCount(const Json& count, std::int64_t fallback);
float readEpsilon(const Json& epsilon, double fallback);
Activation readActivation(const Json& name, std::string_view fallback);

/// The head size of a model that shares its width out among its heads, whose count was read from `key`.
int evenHeadSize(std::int64_t width, int heads, const Json& key);

/// Version 4 has rope_scaling beside rope_theta. Version 5 has both in rope_parameters, perhaps by kind of layer.
Json findRope(const Json& config, std::string_view layerKind = "full_attention");
/// From such an object, which may be missing. `theta` stands in if it has none.
Rotary readRotary(const Json& config, const Json& rope, double theta, std::int64_t contextLimit);

}  // namespace keel::formats
