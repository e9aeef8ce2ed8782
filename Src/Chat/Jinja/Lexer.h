#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "Chat/Jinja/Value.h"

namespace keel::jinja {

struct Token {
    enum class Kind : std::uint8_t { Data, OpenOutput, CloseOutput, OpenTag, CloseTag, Name, Symbol, Literal, End };

    Kind kind = Kind::End;
    int line = 0;
    Text spelling;  ///< Of data, what is left once white space is trimmed.
    Value value;    ///< Of a literal.
};

/// As Jinja does with trim_blocks and lstrip_blocks. The last token is End.
std::vector<Token> tokenize(std::string_view source);

}  // namespace keel::jinja
