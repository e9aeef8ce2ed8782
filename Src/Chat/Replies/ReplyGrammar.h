#pragma once

#include <optional>

#include "Chat/Grammar/Ebnf.h"
#include "Chat/Grammar/MaskCompiler.h"
#include "Chat/Replies/ReplyFormat.h"

namespace keel::chat {

/// For a reply of free reasoning, and then either calls or the answer, which is a symbol of `grammar`. The caller adds
/// the stop tokens.
MaskSpec specOfReply(Ebnf grammar, const std::optional<Ebnf::Symbol>& answer, const ReplyRules& rules);

}  // namespace keel::chat
