#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace keel::chat {

/// How a family of models writes the calls between its markers.
enum class CallSyntax : std::uint8_t {
    Unknown,
    Hermes,        ///< <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>
    QwenXml,       ///< <tool_call><function=f><parameter=x>1</parameter></function></tool_call>
    Llama,         ///< {"name": "f", "parameters": {"x": 1}}, perhaps after <|python_tag|>
    MistralList,   ///< [TOOL_CALLS][{"name": "f", "arguments": {"x": 1}}]
    MistralNamed,  ///< [TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"x": 1}
    Gemma,         ///< <|tool_call>call:f{x:1,y:<|"|>text<|"|>}<tool_call|>
    Harmony,       ///< <|channel|>commentary to=functions.f<|message|>{"x": 1}<|call|>
};

/// How a model writes its reasoning and its calls. A marker that it does not have is empty.
struct ReplyFormat {
    /// From the source of its chat template.
    static ReplyFormat detect(std::string_view source);

    CallSyntax syntax = CallSyntax::Unknown;
    std::string_view callOpen;
    std::string_view callClose;
    std::string_view callId;
    std::string_view callArguments;
    std::string_view quote;  ///< On both sides of a string, where that is not JSON's.

    std::string_view reasoningOpen;
    std::string_view reasoningClose;
    std::string_view afterReasoning;  ///< What the template puts between that and the answer.
};

/// The tokens with which a chat template ends the assistant's turn. A folder may not list them among its stop tokens.
std::vector<std::string_view> endsOfTurn(std::string_view source);

struct Tool {
    /// From OpenAI's form, or from the function alone.
    static Tool fromJson(std::string_view json);

    std::string name;
    std::string parameters;  ///< A JSON Schema.
};

/// What one reply may hold. Its mask and its parser follow the same.
struct ReplyRules {
    enum class Reasoning : std::uint8_t { None, MayOpen, IsOpen };

    /// The end of the prompt says whether the template has already opened the reasoning, or closed it.
    static ReplyRules after(std::string_view prompt, const ReplyFormat& format);

    /// Those that this reply can have. Each may be a special token, or start with one.
    std::vector<std::string_view> markers() const;
    bool isMasked() const noexcept { return hasOutputFormat || requiresCall; }

    ReplyFormat format;
    Reasoning reasoning = Reasoning::None;
    std::vector<Tool> tools;  ///< Those that it may call.
    bool requiresCall = false;
    bool allowsSeveralCalls = true;
    bool hasOutputFormat = false;  ///< A mask shapes the answer, so markers within it are only text.
};

}  // namespace keel::chat
