module;

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

export module Keel.Chat:Conversation;

export namespace keel {

struct ToolCall {
    std::string id;
    std::string name;
    std::string arguments;  ///< A JSON object.

    bool operator==(const ToolCall&) const = default;
};

struct Message {
    std::string role;  ///< "system", "user", "assistant" or "tool".
    std::string content;
    std::string reasoning;
    std::vector<ToolCall> toolCalls;
    std::string toolCallId;  ///< For a tool's message: the call that it answers.
};

/// Messages, with the tools that the model may call and any switches for its template. Bad input throws
/// std::invalid_argument, which says where, and changes nothing.
class Conversation {
public:
    Conversation() = default;
    Conversation(std::initializer_list<Message> messages);
    /// From an object with OpenAI's `messages`, and perhaps `tools`, `chat_template_kwargs` and `reasoning_effort`,
    /// which is the template's variable of that name unless the kwargs have one. Other keys are ignored.
    static Conversation fromJson(std::string_view json);

    void add(const Message& message);
    /// In OpenAI's form: {"type": "function", "function": {"name": ..., "description": ..., "parameters": ...}}.
    void addTool(std::string_view json);
    /// Gives the template a variable, as in set("enable_thinking", "false").
    void set(std::string_view name, std::string_view json);
    /// Forgets the first user's message and all up to the next, to make room. Returns false if there is no next.
    bool dropOldestTurn();

    // Each of these is JSON.

    const std::vector<std::string>& messages() const noexcept { return messages_; }
    const std::vector<std::string>& tools() const noexcept { return tools_; }
    const std::string& variables() const noexcept { return variables_; }

private:
    std::vector<std::string> messages_;
    std::vector<std::string> tools_;
    std::string variables_ = "{}";
};

}  // namespace keel
