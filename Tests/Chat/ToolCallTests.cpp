// Formats, tool choices and the reply's parser, as a service joins them.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "Chat/MarkedModel.h"
#include "Support/Checks.h"
#include "Support/Files.h"

import Keel.Chat;
import Keel.Compute;
import Keel.Devices;
import Keel.Formats;
import Keel.Models;

using namespace keel;
using namespace keel::test;
using nlohmann::json;

namespace {

constexpr std::string_view qwen = R"(<think></think><tool_call>{"name": , "arguments": }</tool_call>)";

/// A model that knows nothing of tools, with a template that only mentions a family's markers.
struct Tiny {
    explicit Tiny(std::string_view markers)
        : service(context, sourcePath("Models/keel-tiny"),
                  {.chatTemplate = "{# " + std::string(markers) + " #}{{ messages[0].content }}"}) {}
    Tiny(const MarkedModel& model, const std::string& chatTemplate)
        : service(context, model.path(), {.chatTemplate = chatTemplate}) {}

    /// The model says this, if the query's own mask lets it.
    Reply say(Query query, std::string_view text) {
        query.mask = [ids = service.tokenizer().encode(text, {.addSpecialTokens = false})](
                         std::span<const std::int32_t> generated, std::span<std::uint32_t> allowed) {
            if (generated.size() >= ids.size()) return;
            const auto id = static_cast<std::size_t>(ids[generated.size()]);
            for (std::size_t word = 0; word < allowed.size(); ++word)
                allowed[word] &= word == id / 32 ? 1U << id % 32 : 0;
        };
        return service.ask(query);
    }

    CpuExecutionContext context{DeviceId::cpu(), 1};
    Service service;
};

Query withTools(ToolChoice choice = {}) {
    Conversation chat{{"user", "Steer"}};
    chat.addTool(R"({"type": "function", "function": {"name": "turn", "parameters": {"type": "object",
        "properties": {"side": {"enum": ["port", "starboard"]}}, "required": ["side"]}}})");
    chat.addTool(R"({"type": "function", "function": {"name": "stop"}})");
    return {.prompt = chat, .toolChoice = std::move(choice)};
}

}  // namespace

TEST_CASE("A required call is made in the model's own syntax", "[replies]") {
    Tiny tiny(GENERATE(as<std::string_view>{}, R"(<tool_call>"arguments": )", "<tool_call><function=><parameter=>",
                       R"(ipython "parameters": )", "[TOOL_CALLS]", "[TOOL_CALLS][CALL_ID][ARGS]",
                       "<|tool_call>call:", "<|channel|><|message|>"));
    const Reply turn = tiny.service.ask(withTools({ToolChoice::Kind::Required, "turn"}));
    CHECK(turn.text.empty());
    REQUIRE(turn.toolCalls.size() == 1);
    CHECK(turn.toolCalls[0].name == "turn");
    const json arguments = json::parse(turn.toolCalls[0].arguments);
    CHECK((arguments == json{{"side", "port"}} || arguments == json{{"side", "starboard"}}));

    const Reply stop = tiny.service.ask(withTools({ToolChoice::Kind::Required, "stop"}));
    REQUIRE(stop.toolCalls.size() == 1);
    CHECK(stop.toolCalls[0].arguments == "{}");
    CHECK(stop.toolCalls[0].id != turn.toolCalls[0].id);
}

TEST_CASE("A format applies after the reasoning, and leaves room for a call", "[replies]") {
    Tiny tiny(qwen);
    Query query = withTools();
    query.format = OutputFormat::regex("aye|nay");
    const Reply answer = tiny.say(query, "<think>Hm</think>");
    CHECK(answer.reasoning == "Hm");
    CHECK((answer.text == "aye" || answer.text == "nay"));

    query.toolChoice.allowsSeveral = false;
    const Reply call = tiny.say(query, "<tool_call>");
    CHECK(call.text.empty());
    CHECK(call.toolCalls.size() == 1);
}

TEST_CASE("Calls are read only if the query allows them", "[replies]") {
    Tiny tiny(qwen);
    const std::string call = R"(<tool_call>{"name": "stop"}</tool_call>)";
    const auto replyTo = [&](ToolChoice::Kind kind) {
        Query query = withTools({kind});
        query.maxTokens = std::ssize(tiny.service.tokenizer().encode(call, {.addSpecialTokens = false}));
        return tiny.say(query, call);
    };
    CHECK(replyTo(ToolChoice::Kind::Auto).toolCalls.size() == 1);
    CHECK(replyTo(ToolChoice::Kind::None).text == call);
}

TEST_CASE("A call that cannot be ensured is refused", "[replies]") {
    Tiny tiny(qwen);
    const ToolChoice required{ToolChoice::Kind::Required};
    CHECK_REFUSED(Tiny("").service.submit(withTools(required)), std::invalid_argument, "chat template writes none");
    CHECK_REFUSED(tiny.service.submit(withTools({required.kind, "sink"})), std::invalid_argument, "'sink'");
    CHECK_REFUSED(tiny.service.submit({.prompt = RawText{"a"}, .toolChoice = required}), std::invalid_argument,
                  "no tools");

    Query query = withTools(required);
    std::get<Conversation>(query.prompt)
        .addTool(R"({"type": "function", "function": {"name": "odd", "parameters": {"not": {"required": ["a"]}}}})");
    CHECK_REFUSED(tiny.service.submit(query), std::invalid_argument, "\"odd\" cannot be ensured: in the schema: 'not'");
}

TEST_CASE("gpt-oss stops at an answer or a call, and takes its own reply back", "[replies]") {
    const MarkedModel model = harmonyModel();
    Tiny tiny(model, harmonyTemplate());
    const std::string next = "<|end|><|start|>assistant";
    const std::string thought = "<|channel|>analysis<|message|>Hm" + next;
    Query query = withTools();
    query.maxTokens = 120;
    const Reply answer = tiny.say(query, thought + "<|channel|>final<|message|>Aye<|return|>Never");
    CHECK(answer.reasoning == "Hm");
    CHECK(answer.text == "Aye");

    const Reply call =
        tiny.say(query, thought + "<|channel|>commentary<|message|>Now" + next +
                            "<|channel|>commentary to=functions.stop <|constrain|>json<|message|>{}<|call|>Never");
    CHECK(call.text == "Now");
    REQUIRE(call.toolCalls.size() == 1);
    auto& chat = std::get<Conversation>(query.prompt);
    chat.add(call.toMessage());
    CHECK_THAT(tiny.service.prompts().chatTemplate().render(chat).text,
               Catch::Matchers::ContainsSubstring("Hm\nNow" + next + " to=functions.stop"));

    query = withTools();
    query.format = OutputFormat::regex("aye|nay");
    const Reply formatted = tiny.say(query, thought + "<|channel|>final");
    CHECK(formatted.reasoning == "Hm");
    CHECK((formatted.text == "aye" || formatted.text == "nay"));
    CHECK(tiny.say(withTools({ToolChoice::Kind::Required}), thought).toolCalls.size() == 1);
}

TEST_CASE("A reply stops where its template ends a turn, though the folder does not say so", "[replies]") {
    const std::string end = GENERATE("<end_of_turn>", "<turn|>", "<|tool_response>", "<|end|>");
    const MarkedModel model{{end}};
    Tiny tiny(model, "{{ messages[0].content }}" + end + "<|assistant|>");
    CHECK(tiny.say({.prompt = Conversation{{"user", "Hi"}}, .maxTokens = 9}, "Aye" + end + "Never").text == "Aye");
    CHECK(tiny.say({.prompt = RawText{"Hi"}, .maxTokens = 9}, "A" + end + "B").text.starts_with("AB"));
}
