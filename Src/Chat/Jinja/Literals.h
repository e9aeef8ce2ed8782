#pragma once

#include <cstddef>
#include <optional>
#include <string_view>

#include "Chat/Jinja/Value.h"

namespace keel::jinja {

struct SpeltValue {
    Value value;
    std::size_t bytes = 0;
};

/// The string or number that a text starts with, if any. After a dot there is no fraction, as in `rows.0.1`.
std::optional<SpeltValue> readLiteral(std::string_view text, bool followsDot);

}  // namespace keel::jinja
