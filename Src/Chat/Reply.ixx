module;

#include <cstdint>
#include <string>
#include <vector>

export module Keel.Chat:Reply;

import Keel.Models;
import :Conversation;

export namespace keel {

/// Some of a reply. Its texts are valid UTF-8, and its tool calls are whole.
struct ReplyPart {
    void append(const ReplyPart& later);
    bool empty() const noexcept { return text.empty() && reasoning.empty() && toolCalls.empty() && ids.empty(); }

    std::string text;
    std::string reasoning;
    std::vector<ToolCall> toolCalls;
    /// Text is held back while it might be the start of a stop string or a tool call, so these can run ahead of it.
    std::vector<std::int32_t> ids;
    std::vector<LogProbs> logProbs;  ///< For each of the ids, if the query asked for them.
};

/// All the parts together, and how they came about.
struct Reply : ReplyPart {
    /// To add to the conversation.
    Message toMessage() const { return {"assistant", text, reasoning, toolCalls}; }

    StopReason stopReason = StopReason::MaxTokens;
    std::vector<std::int32_t> promptIds;
    std::int64_t cachedTokens = 0;  ///< Of the prompt's: those that were in the cache already.
    std::uint64_t seed = 0;
    std::int64_t draftedTokens = 0;
    std::int64_t acceptedTokens = 0;
    double secondsToFirstToken = 0;  ///< From when it was submitted.
    double secondsToLastToken = 0;
};

}  // namespace keel
