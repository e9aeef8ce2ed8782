#pragma once

#include <stdexcept>
#include <string_view>
#include <utility>

#include "Common/Format.h"

namespace keel::jinja {

/// Whatever stops a template from being parsed or rendered.
class Error : public std::runtime_error {
public:
    using std::runtime_error::runtime_error;

    int line = 0;  ///< In the template, from 1. Zero until that is known.
};

class LimitError : public Error {
public:
    using Error::Error;
};

/// Where Python would raise an exception.
template <class... Arguments>
[[noreturn]] void raise(std::format_string<Arguments...> message, Arguments&&... arguments) {
    throw Error{formatted(message, std::forward<Arguments>(arguments)...)};
}

/// Where Jinja might have carried on.
[[noreturn]] inline void lacks(std::string_view feature) {
    raise("Keel does not support {}", feature);
}

}  // namespace keel::jinja
