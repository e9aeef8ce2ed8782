#pragma once

#include <string_view>
#include <vector>

#include "Chat/Replies/ReplyFormat.h"
#include "Chat/Replies/ReplyParser.h"

namespace keel::chat {

/// Whether a call is of a tool that was offered, with an object for its arguments.
bool isSound(const ParsedCall& call, const ReplyRules& rules);

/// Reads the calls, still without ids, in the text between a call's markers. There are none if any is damaged, or is
/// for a tool that was not offered.
std::vector<ParsedCall> readCalls(std::string_view text, const ReplyRules& rules);

}  // namespace keel::chat
