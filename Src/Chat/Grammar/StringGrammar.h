#pragma once

#include "Chat/Grammar/Ebnf.h"
#include "Chat/Grammar/Notation.h"
#include "Chat/Grammar/Regex.h"

namespace keel::chat {

/// Adds the rules for a string, with its quotes, whose content matches.
Ebnf::Symbol addString(Ebnf& grammar, const Regex& content, const Notation& notation);

}  // namespace keel::chat
