#pragma once

#include <string_view>

#include "Chat/Grammar/Ebnf.h"
#include "Chat/Grammar/Notation.h"

namespace keel::chat {

/// Adds the rules for values that are valid under a JSON Schema. xgrammar's own converter passes over the keywords
/// that it cannot follow, and lets control characters and lone surrogates into strings. This refuses instead.
Ebnf::Symbol addSchema(Ebnf& grammar, std::string_view schema);

/// The same for a tool's arguments, which are an object.
Ebnf::Symbol addArguments(Ebnf& grammar, std::string_view schema, const Notation& notation);

}  // namespace keel::chat
