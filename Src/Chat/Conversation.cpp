module;

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Chat/Jinja/Error.h"
#include "Chat/Jinja/Json.h"
#include "Chat/Jinja/Value.h"
#include "Chat/Template/Messages.h"
#include "Common/Require.h"
#include "Formats/Support/Utf8.h"

module Keel.Chat;

namespace keel {
namespace {

using chat::memberOf;
using chat::requireShape;
using jinja::Dict;
using jinja::Text;
using jinja::Value;

constexpr std::size_t maxJsonBytes = std::size_t{32} << 20;

/// Calls `work` within the limit on memory, and turns the engine's errors into refusals.
template <class Work>
auto reading(std::string_view what, const Work& work) {
    const jinja::Budget budget{INT64_MAX};
    try {
        return work();
    } catch (const jinja::Error& error) {
        refuse("cannot read {}: {}", what, error.what());
    }
}

Value parse(std::string_view json) {
    if (json.size() > maxJsonBytes) jinja::raise("it is longer than {} MiB", maxJsonBytes >> 20);
    return jinja::parseJson(json);
}

std::string jsonOf(const Value& value) {
    return std::string{jinja::toJson(value).view()};
}

Text textOf(std::string_view text, std::string_view what) {
    const auto offset = formats::findInvalidUtf8(text);
    if (offset) jinja::raise("its {} is not valid UTF-8 at byte {}", what, *offset);
    return Text{text};
}

Value valueOf(const ToolCall& call) {
    Dict function;
    function.set("name", textOf(call.name, "call's name"));
    function.set("arguments", textOf(call.arguments, "call's JSON"));
    Dict wrapper;
    if (!call.id.empty()) wrapper.set("id", textOf(call.id, "call's id"));
    wrapper.set("type", Text{"function"});
    wrapper.set("function", std::move(function));
    return wrapper;
}

Value valueOf(const Message& message) {
    Dict object;
    object.set("role", textOf(message.role, "role"));
    object.set("content", textOf(message.content, "content"));
    if (!message.reasoning.empty()) object.set("reasoning_content", textOf(message.reasoning, "reasoning"));
    jinja::Values calls;
    for (const ToolCall& call : message.toolCalls) calls.push_back(valueOf(call));
    if (!calls.empty()) object.set("tool_calls", std::move(calls));
    if (!message.toolCallId.empty()) object.set("tool_call_id", textOf(message.toolCallId, "call's id"));
    return object;
}

/// Checks each item of a list, and returns their JSON.
template <class Check>
std::vector<std::string> itemsOf(const Value& list, std::string_view name, const Check& check) {
    requireShape(list.asSequence() != nullptr, list, std::string{name}, "a list");
    std::vector<std::string> items;
    for (const Value& item : list.asSequence()->items) {
        check(item, formatted("{}[{}]", name, items.size()));
        items.push_back(jsonOf(item));
    }
    return items;
}

void requireFreeName(std::string_view name) {
    require(name != "messages" && name != "tools" && name != "add_generation_prompt",
            "'{}' is not a variable that can be set for a chat template", name);
}

}  // namespace

Conversation::Conversation(std::initializer_list<Message> messages) {
    for (const Message& message : messages) add(message);
}

Conversation Conversation::fromJson(std::string_view json) {
    return reading("the conversation", [&] {
        const jinja::Value root = parse(json);
        requireShape(root.asDict() != nullptr, root, "the conversation", "an object that has 'messages'");
        Conversation conversation;
        conversation.messages_ = itemsOf(memberOf(root, "messages"), "messages", chat::requireMessage);
        require(!conversation.messages_.empty(), "messages is empty; expected at least one");
        Dict variables;
        if (const jinja::Value given = memberOf(root, "chat_template_kwargs"); chat::isGiven(given)) {
            requireShape(given.asDict() != nullptr, given, "chat_template_kwargs", "an object");
            for (const auto& [name, value] : given.dict()) requireFreeName(name.text().view());
            variables = given.dict();
        }
        if (const jinja::Value effort = memberOf(root, "reasoning_effort"); chat::isGiven(effort)) {
            requireShape(effort.asText() != nullptr, effort, "reasoning_effort", "a string");
            if (variables.find("reasoning_effort") == nullptr) variables.set("reasoning_effort", effort);
        }
        if (const jinja::Value tools = memberOf(root, "tools"); chat::isGiven(tools)) {
            conversation.tools_ = itemsOf(tools, "tools", chat::requireTool);
            if (!tools.isTrue()) variables.set("tools", tools);  // Some templates take an empty list, but not none.
        }
        conversation.variables_ = jsonOf(std::move(variables));
        return conversation;
    });
}

void Conversation::add(const Message& message) {
    const std::string where = formatted("messages[{}]", messages_.size());
    reading(where, [&] {
        const jinja::Value value = valueOf(message);
        chat::requireMessage(value, where);
        messages_.push_back(jsonOf(value));
    });
}

void Conversation::addTool(std::string_view json) {
    const std::string where = formatted("tools[{}]", tools_.size());
    reading(where, [&] {
        const jinja::Value tool = parse(json);
        chat::requireTool(tool, where);
        tools_.push_back(jsonOf(tool));
    });
}

void Conversation::set(std::string_view name, std::string_view json) {
    requireFreeName(name);
    reading("the template's variable", [&] {
        Dict variables = jinja::parseJson(variables_).dict();
        variables.set(textOf(name, "name"), parse(json));
        if (variables.depth() > jinja::maxJsonDepth) jinja::raise("it is nested too deep");
        variables_ = jsonOf(std::move(variables));
    });
}

bool Conversation::dropOldestTurn() {
    const auto isFromUser = [](const std::string& message) {
        return memberOf(jinja::parseJson(message), "role").text().view() == "user";
    };
    const auto first = std::ranges::find_if(messages_, isFromUser);
    if (first == messages_.end()) return false;
    const auto next = std::find_if(first + 1, messages_.end(), isFromUser);
    if (next == messages_.end()) return false;
    messages_.erase(first, next);
    return true;
}

}  // namespace keel
