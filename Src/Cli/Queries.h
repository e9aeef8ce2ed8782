/// What the commands that run a language model share. Include it after every standard header.
#pragma once

#include <cstdint>
#include <functional>

#include "Cli/Running.h"

namespace keel::cli {

/// From --messages or --system, and otherwise empty.
Conversation conversationOf(const Arguments& arguments);
/// All but the prompt.
Query queryOf(const Arguments& arguments);
/// Fails at once if the query would need a setting of the folder's that Keel cannot honour.
GenerationConfig generationConfigOf(const Arguments& arguments, const ModelFiles& files, const Query& query);

ModelConfig readDecoder(const ModelFiles& files);
/// With a context of `tokens` if the default is too short.
Generator loadGenerator(const Arguments& arguments, IExecutionContext& context, const ModelFiles& files,
                        const ModelConfig& model, std::int64_t tokens = 0);

Json toJson(const ToolCall& call);
/// Waits for the reply, and cancels it once `isInterrupted`. If it is to be shown, its text and its calls are printed
/// as they come, and its reasoning as a message.
Reply receive(ReplyStream stream, bool isShown, const std::function<bool()>& isInterrupted = {});

}  // namespace keel::cli
