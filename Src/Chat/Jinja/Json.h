#pragma once

#include <optional>
#include <string_view>

#include "Chat/Jinja/Value.h"

namespace keel::jinja {

inline constexpr int maxJsonDepth = 100;

/// As Python's json.loads: keys keep their order, and integers their digits. Every string is quoted.
Value parseJson(std::string_view json);

/// The arguments of json.dumps.
struct JsonStyle {
    bool asciiOnly = false;
    std::optional<Text> indent;
    Text afterItem{", "};
    Text afterKey{": "};
    bool sortsKeys = false;
};

Text toJson(const Value& value, const JsonStyle& style = {});

}  // namespace keel::jinja
