#pragma once

#include <format>
#include <stdexcept>
#include <utility>

namespace keel {

template <class... Arguments>
void require(bool holds, std::format_string<Arguments...> message, Arguments&&... arguments) {
    if (!holds) throw std::invalid_argument(std::format(message, std::forward<Arguments>(arguments)...));
}

}  // namespace keel
