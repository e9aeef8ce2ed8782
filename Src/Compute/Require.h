#pragma once

#include <stdexcept>
#include <utility>

#include "Substitutes/Formatted.h"

namespace keel {

template <class... Arguments>
[[noreturn]] void refuse(std::format_string<Arguments...> message, Arguments&&... arguments) {
    throw std::invalid_argument(formatted(message, std::forward<Arguments>(arguments)...));
}

template <class... Arguments>
void require(bool holds, std::format_string<Arguments...> message, Arguments&&... arguments) {
    if (!holds) refuse(message, std::forward<Arguments>(arguments)...);
}

}  // namespace keel
