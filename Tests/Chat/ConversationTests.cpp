#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "Chat/Templates.h"
#include "Support/Checks.h"

import Keel.Chat;

namespace keel::test {
namespace {

using nlohmann::json;

TEST_CASE("Messages that are added take OpenAI's form", "[chat][conversation]") {
    Conversation conversation{{"assistant", "", "Hm", {{"c1", "tides", R"({"a":1})"}}}, {"tool", "é\"", "", {}, "c1"}};
    conversation.set("a", "1");
    conversation.set("b", "[]");
    conversation.set("a", "false");
    CHECK(json::parse(conversation.messages()[0]) == json::parse(R"({"role": "assistant", "content": "",
        "reasoning_content": "Hm",
        "tool_calls": [{"id": "c1", "type": "function", "function": {"name": "tides", "arguments": "{\"a\":1}"}}]})"));
    CHECK(conversation.messages()[1] == R"({"role": "tool", "content": "é\"", "tool_call_id": "c1"})");
    CHECK(conversation.variables() == R"({"a": false, "b": []})");
}

TEST_CASE("A bad conversation is refused, saying where", "[chat][conversation]") {
    const auto with = [](const std::string& rest) { return R"({"messages": [{"role": "user", )" + rest + "}]}"; };
    const auto besides = [](const std::string& key) {
        return R"({"messages": [{"role": "user", "content": ""}], )" + key + "}";
    };
    const std::vector<std::pair<std::string, std::string>> cases{
        {"", "not valid JSON at byte 1"},
        {"{} x", "not valid JSON at byte 4"},
        {std::string{"{}\0x", 4}, "a NUL at byte 2"},
        {"[]", "the conversation is an empty list; expected an object"},
        {"{}", "messages is missing; expected a list"},
        {R"({"messages": []})", "messages is empty"},
        {R"({"messages": ["a"]})", "messages[0] is a string; expected an object"},
        {R"({"messages": [{"content": "a"}]})", "messages[0].role is missing"},
        {with(R"("text": "a")"), "messages[0].content is missing"},
        {with(R"("content": 1)"), "messages[0].content is a number"},
        {with("\"content\": \"\xC3\""), "not valid UTF-8 at byte 43"},
        {with(R"("content": "\ud800")"), "surrogate"},
        {with(R"("content": [{"type": "image_url"}])"), "messages[0].content[0] has the type 'image_url'"},
        {with(R"("content": [{"type": "text"}])"), "messages[0].content[0].text is missing"},
        {with(R"("content": "", "name": 1)"), "messages[0].name is a number"},
        {with(R"("content": "", "tool_calls": {})"), "tool_calls is an object; expected a list"},
        {with(R"("content": "", "tool_calls": [{"function": {}}])"), "tool_calls[0].function.name is missing"},
        {with(R"("content": "", "tool_calls": [{"name": "f", "arguments": 1}])"),
         "tool_calls[0].arguments is a number"},
        {besides(R"("tools": [{"type": "function"}])"), "tools[0].function is missing"},
        {besides(R"("tools": [{"name": "f", "parameters": []}])"), "tools[0].parameters is an empty list"},
        {besides(R"("chat_template_kwargs": 1)"), "chat_template_kwargs is a number"},
        {besides(R"("chat_template_kwargs": {"messages": []})"), "'messages' is not a variable that can be set"},
        {std::string(1'000'000, '['), "nested more than 100 deep"},
        {std::string((32 << 20) + 1, ' '), "longer than 32 MiB"},
    };
    for (const auto& [text, words] : cases) CHECK_REFUSED(Conversation::fromJson(text), std::invalid_argument, words);
}

TEST_CASE("A refusal leaves a conversation as it was", "[chat][conversation]") {
    Conversation conversation{{"user", "a"}};
    CHECK_REFUSED(conversation.add({"user", "a\xFF"}), std::invalid_argument, "messages[1]: its content is not valid");
    CHECK_REFUSED(conversation.add({"", "a"}), std::invalid_argument, "messages[1].role is an empty string");
    CHECK_REFUSED(conversation.addTool("{"), std::invalid_argument, "tools[0]: it is not valid JSON");
    CHECK_REFUSED(conversation.set("a", "False"), std::invalid_argument, "not valid JSON");
    CHECK_REFUSED(conversation.set("a", repeated("[", 100) + repeated("]", 100)), std::invalid_argument, "too deep");
    CHECK_REFUSED(conversation.set("tools", "[]"), std::invalid_argument, "'tools'");
    CHECK(conversation.messages().size() == 1);
    CHECK(conversation.tools().empty());
    CHECK(conversation.variables() == "{}");
}

TEST_CASE("Dropping the oldest turn keeps the system's message and the latest question", "[chat][conversation]") {
    Conversation conversation{{"system", "s"}, {"user", "1"}, {"assistant", "2"}, {"tool", "3"}, {"user", "4"}};
    CHECK(conversation.dropOldestTurn());
    CHECK_FALSE(conversation.dropOldestTurn());
    CHECK(conversation.messages() == Conversation{{"system", "s"}, {"user", "4"}}.messages());
    CHECK_FALSE(Conversation{}.dropOldestTurn());
}

}  // namespace
}  // namespace keel::test
