/// Throughout Keel, to `refuse` is to throw std::invalid_argument because a caller passed something wrong, and to
/// `fail` is to throw std::runtime_error because of a file or a device. To `require` is to check, and throw if need be.
#pragma once

#include <stdexcept>
#include <utility>

#include "Common/Format.h"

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
