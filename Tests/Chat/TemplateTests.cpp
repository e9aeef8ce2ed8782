#include <cstdint>
#include <ctime>
#include <filesystem>
#include <future>
#include <nlohmann/json.hpp>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "Chat/Templates.h"
#include "Support/Checks.h"

import Keel.Chat;
import Keel.Formats;

namespace keel::test {
namespace {

using nlohmann::json;

const Conversation greeting{{"user", "Hello"}};

/// Null if it is refused.
json textOf(const auto& render) {
    try {
        return render().text;
    } catch (const std::invalid_argument&) {
        return nullptr;
    }
}

Conversation conversationOf(const json& stored) {
    return Conversation::fromJson(stored["conversation"].get<std::string>());
}

void checkCases(const ChatTemplate& chat, const Tokenizer& tokenizer, const std::string& file) {
    for (const json& stored : readChatCases(file)) {
        CAPTURE(stored["name"]);
        const Conversation conversation = conversationOf(stored);
        CHECK(textOf([&] { return chat.render(conversation); }) == stored["text"]);
        CHECK(textOf([&] { return chat.render(conversation, false); }) == stored["closed"]);
        if (!stored["ids"].is_null()) CHECK(json(chat.render(conversation).encode(tokenizer)) == stored["ids"]);
    }
}

TEST_CASE("Jinja's expressions and statements give what they give in transformers, or fail as there",
          "[chat][template]") {
    const ChatFolder folder;
    const Conversation conversation = Conversation::fromJson(readChatFile("variables.json"));
    for (const json& stored : readChatCases("snippets.json")) {
        const std::string source = stored["template"];
        CAPTURE(source);
        CHECK(textOf([&] { return ChatTemplate{folder.path(), source}.render(conversation); }) == stored["text"]);
    }
}

TEST_CASE("A template with tools and reasoning gives transformers' text and ids", "[chat][template]") {
    const ChatFolder folder;
    checkCases({folder.path(), readChatFile("tools.jinja")}, Tokenizer{folder.path()}, "conversations.json");
}

TEST_CASE("A three-turn chat with SmolLM2 has transformers' ids", "[chat][template][real]") {
    std::filesystem::path folder;
    try {
        folder = findModelFolder("HuggingFaceTB/SmolLM2-135M-Instruct");
    } catch (const std::runtime_error& error) {
        SKIP(error.what());
    }
    checkCases(ChatTemplate::find(folder).value(), Tokenizer{folder}, "smollm2.json");
}

TEST_CASE("OpenAI's forms reach a template in the form that it understands", "[chat][template]") {
    const ChatFolder folder;
    for (const json& stored : readChatCases("forms.json")) {
        CAPTURE(stored["name"]);
        const ChatTemplate chat{folder.path(), stored["template"].get<std::string>()};
        CHECK(chat.render(conversationOf(stored)).text == stored["text"].get<std::string>());
    }
}

TEST_CASE("A folder's templates and special tokens are those that transformers finds", "[chat][template]") {
    Conversation withTools = greeting;
    withTools.addTool(R"({"name": "tides"})");
    for (const json& stored : readChatCases("folders.json")) {
        CAPTURE(stored["name"]);
        const ChatFolder folder;
        std::filesystem::create_directory(folder / "additional_chat_templates");
        for (const auto& file : stored["files"].items())
            writeFile(folder / file.key(), file.value().get<std::string>());
        const ChatTemplate chat = ChatTemplate::find(folder.path()).value();
        CHECK(textOf([&] { return chat.render(greeting); }) == stored["usual"]);
        CHECK(textOf([&] { return chat.render(withTools); }) == stored["tools"]);
        CHECK(chat.endToken() == stored["end"].get<std::string>());
    }
}

TEST_CASE("An adapter's template comes first, and a processor's last", "[chat][template]") {
    const ChatFolder base;
    writeFile(base / "model.safetensors", "");
    const TemporaryFolder adapter;
    writeFile(adapter / "adapter_config.json", "{}");
    const ModelFiles files{base.path(), adapter.path()};
    CHECK_FALSE(ChatTemplate::find(files));

    writeFile(base / "chat_template.json", R"({"chat_template": "processor"})");
    CHECK(ChatTemplate::find(files)->source() == "processor");
    writeFile(base / "chat_template.jinja", "\xEF\xBB\xBF{{ 'base' }}\r\n");
    CHECK(ChatTemplate::find(files)->render(greeting).text == "base");
    writeFile(adapter / "chat_template.jinja", "adapter{{ eos_token }}");
    CHECK(ChatTemplate::find(files)->render(greeting).text == "adapter<|im_end|>");
}

TEST_CASE("What a template cannot do is refused by name, with its file and line", "[chat][template]") {
    const ChatFolder folder;
    const auto load = [&](const std::string& secondLine) {
        writeFile(folder / "chat_template.jinja", "a\n" + secondLine + "\nb");
        return ChatTemplate::find(folder.path()).value();
    };
    CHECK_REFUSED(
        load("{% import 'x' as y %}"), std::runtime_error,
        "chat_template.jinja: cannot read the chat template at line 2: Keel does not support the tag 'import'");
    CHECK_REFUSED(load("{{ 'a'|urlize }}"), std::runtime_error, "line 2: Keel does not support the filter 'urlize'");
    CHECK_REFUSED(load("{{ 1 + }}"), std::runtime_error, "line 2: expected an expression; found the end of the tag");
    CHECK_REFUSED(load("{% if 1 %}{{ 1 is prime }}{% endif %}").render(greeting), std::invalid_argument,
                  "in chat_template.jinja stopped at line 2: Keel does not support the test 'prime'");
    CHECK_REFUSED(load("{{ 'a'.encode() }}").render(greeting), std::invalid_argument, "support the method 'encode'");
    CHECK_REFUSED(load("{{ 2 ** 64 }}").render(greeting), std::invalid_argument, "integers of more than 64 bits");
    CHECK_REFUSED(load("{{ raise_exception('Take turns') }}").render(greeting), std::invalid_argument, "2: Take turns");
    CHECK_REFUSED(load("{{ messages[0].age + 1 }}").render(greeting), std::invalid_argument, "'age' is undefined");
    CHECK_REFUSED(load("").render({}), std::invalid_argument, "no messages");
    CHECK_REFUSED(ChatTemplate(folder.path(), "\xFF"), std::invalid_argument, "not valid UTF-8");
}

TEST_CASE("A request's reasoning_effort reaches the template, and thinking is not dropped unseen", "[chat][template]") {
    const ChatFolder folder;
    const ChatTemplate chat{folder.path(), "{{ reasoning_effort }}"};
    const auto render = [&](const std::string& more, const std::string& content = R"("Hi")") {
        return chat
            .render(
                Conversation::fromJson(R"({"messages": [{"role": "user", "content": )" + content + "}]" + more + "}"))
            .text;
    };
    CHECK(render(R"(, "reasoning_effort": null)").empty());
    CHECK(render(R"(, "reasoning_effort": "low")") == "low");
    CHECK(render(R"(, "reasoning_effort": "low", "chat_template_kwargs": {"reasoning_effort": "high"})") == "high");
    CHECK_REFUSED(render(R"(, "reasoning_effort": 3)"), std::invalid_argument, "reasoning_effort is a number");
    CHECK_REFUSED(render("", R"([{"type": "thinking", "thinking": "Hm"}])"), std::invalid_argument, "reads no parts");
}

TEST_CASE("strftime_now gives today's date", "[chat][template]") {
    const ChatFolder folder;
    const auto today = [] {
        const std::time_t now = std::time(nullptr);
        std::string date(11, '\0');
        std::strftime(date.data(), date.size() + 1, "%d %b %Y", std::localtime(&now));
        return date;
    };
    const std::string before = today();
    const std::string date = ChatTemplate{folder.path(), "{{ strftime_now('%d %b %Y') }}"}.render(greeting).text;
    CHECK((date == before || date == today()));
}

TEST_CASE("Threads can share a template", "[chat][template][overlap]") {
    const ChatFolder folder;
    const ChatTemplate chat{folder.path(), readChatFile("tools.jinja")};
    const json stored = readChatCases("conversations.json")[4];
    const Conversation conversation = conversationOf(stored);
    std::vector<std::future<ChatPrompt>> prompts;
    for (int i = 0; i < 8; ++i)
        prompts.push_back(std::async(std::launch::async, [&] { return chat.render(conversation); }));
    for (auto& prompt : prompts) CHECK(prompt.get().text == stored["text"].get<std::string>());
}

}  // namespace
}  // namespace keel::test
