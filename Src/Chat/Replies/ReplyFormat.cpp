#include "Chat/Replies/ReplyFormat.h"

#include <nlohmann/json.hpp>

#include "Chat/Replies/Harmony.h"
#include "Chat/Replies/JsonText.h"
#include "Common/Require.h"

namespace keel::chat {
namespace {

bool has(std::string_view source, std::string_view text) {
    return source.find(text) != std::string_view::npos;
}

bool isHarmony(std::string_view source) {
    return has(source, harmony::channel) && has(source, harmony::message);
}

ReplyFormat callsOf(std::string_view source) {
    using enum CallSyntax;
    if (has(source, "<|tool_call>call:")) {
        return {.syntax = Gemma, .callOpen = "<|tool_call>", .callClose = "<tool_call|>", .quote = "<|\"|>"};
    }
    if (has(source, "<start_function_call>call:")) {
        return {.syntax = Gemma,
                .callOpen = "<start_function_call>",
                .callClose = "<end_function_call>",
                .quote = "<escape>"};
    }
    if (has(source, "[TOOL_CALLS]")) {
        if (!has(source, "[ARGS]")) return {.syntax = MistralList, .callOpen = "[TOOL_CALLS]"};
        return {.syntax = MistralNamed,
                .callOpen = "[TOOL_CALLS]",
                .callId = has(source, "[CALL_ID]") ? "[CALL_ID]" : "",
                .callArguments = "[ARGS]"};
    }
    if (has(source, "<tool_call>") && !has(source, "<tool_calls>")) {
        // Other families put syntaxes of their own between these tags.
        const bool isXml = has(source, "<function=") && has(source, "<parameter=");
        if (!isXml && !has(source, R"("arguments": )") && !has(source, R"(\"arguments\": )")) return {};
        return {.syntax = isXml ? QwenXml : Hermes, .callOpen = "<tool_call>", .callClose = "</tool_call>"};
    }
    if (has(source, "ipython") && has(source, R"("parameters": )"))
        return {.syntax = Llama, .callOpen = "<|python_tag|>"};
    return {};
}

}  // namespace

ReplyFormat ReplyFormat::detect(std::string_view source) {
    if (isHarmony(source)) return {.syntax = CallSyntax::Harmony};
    ReplyFormat format = callsOf(source);
    if (has(source, "<|channel>thought")) {
        format.reasoningOpen = "<|channel>thought";
        format.reasoningClose = "<channel|>";
    } else if (has(source, "[THINK]")) {
        format.reasoningOpen = "[THINK]";
        format.reasoningClose = "[/THINK]";
    } else if (has(source, "<think>") || has(source, "</think>")) {
        format.reasoningOpen = "<think>";
        format.reasoningClose = "</think>";
        format.afterReasoning = "\n\n";
    }
    return format;
}

std::vector<std::string_view> endsOfTurn(std::string_view source) {
    if (isHarmony(source)) return {harmony::endOfAnswer, harmony::endOfCall};
    // Gemma 4 ends its calls by opening the place for their results.
    std::vector<std::string_view> ends{"<|im_end|>",    "<|eot_id|>", "<|eom_id|>",
                                       "<end_of_turn>", "<turn|>",    "<|tool_response>"};
    if (has(source, "<|assistant|>")) ends.emplace_back("<|end|>");  // Phi's. For others it ends only a part of a turn.
    std::erase_if(ends, [&](std::string_view end) { return !has(source, end); });
    return ends;
}

Tool Tool::fromJson(std::string_view json) {
    require(nlohmann::json::accept(json), "a tool must be JSON");
    const std::string_view function = memberOf(json, "function").value_or(json);
    const std::optional<std::string> name = stringOf(memberOf(function, "name").value_or(""));
    require(name && !name->empty(), "a tool must have a name");
    const std::string_view parameters = memberOf(function, "parameters").value_or("null");
    return {*name, std::string(parameters == "null" ? R"({"properties": {}})" : parameters)};
}

ReplyRules ReplyRules::after(std::string_view prompt, const ReplyFormat& format) {
    ReplyRules rules{.format = format};
    prompt = trimmed(prompt);
    if (format.syntax == CallSyntax::Harmony) {
        if (!prompt.ends_with(harmony::message)) rules.reasoning = Reasoning::MayOpen;
        if (prompt.ends_with(harmony::analysisOpen)) rules.reasoning = Reasoning::IsOpen;
    }
    if (format.reasoningOpen.empty()) return rules;
    if (prompt.ends_with(format.reasoningOpen)) {
        rules.reasoning = Reasoning::IsOpen;
    } else if (!prompt.ends_with(format.reasoningClose)) {
        rules.reasoning = Reasoning::MayOpen;
    }
    return rules;
}

std::vector<std::string_view> ReplyRules::markers() const {
    std::vector<std::string_view> markers;
    if (format.syntax == CallSyntax::Harmony) {
        markers = {harmony::start, harmony::channel, harmony::constrain, harmony::message, harmony::end};
        // Under a mask, these two can only stop the reply.
        if (!isMasked()) markers.insert(markers.end(), {harmony::endOfCall, harmony::endOfAnswer});
        return markers;
    }
    if (!tools.empty())
        markers = {format.callOpen, format.callClose, format.callId, format.callArguments, format.quote};
    // With no mask to stop it, a model may reason though its prompt says not to.
    if (reasoning != Reasoning::None || !hasOutputFormat) {
        markers.insert(markers.end(), {format.reasoningOpen, format.reasoningClose});
    }
    std::erase(markers, std::string_view{});
    return markers;
}

}  // namespace keel::chat
