#include "Chat/Template/Dialect.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#include "Chat/Jinja/Error.h"
#include "Chat/Jinja/Json.h"
#include "Chat/Template/Messages.h"

namespace keel::chat {
namespace {

using jinja::Dict;
using jinja::Text;
using jinja::Value;
using jinja::Values;

/// Templates spell special tokens with these, as in '<|' + role + '|>'. Any other role stays quoted.
constexpr auto knownRoles = std::to_array<std::string_view>(
    {"system", "developer", "user", "assistant", "model", "tool", "function", "ipython", "observation"});

constexpr std::int64_t trialSteps = 200'000;
constexpr std::string_view trialQuestion = R"({"role": "user", "content": "Hello"})";
constexpr std::string_view trialTools = R"([{"type": "function", "function": {"name": "f", "description": "F",
    "parameters": {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}, "required": ["a"]}}}])";
constexpr std::string_view trialObject = R"({"a": "KEEL_VALUE"})";
constexpr std::string_view trialString = R"("{\"a\": \"KEEL_VALUE\"}")";
// A part's extra key shows only if the template prints the list as it stands.
constexpr std::string_view trialParts =
    R"([{"type": "text", "text": "KEEL_ONE", "KEEL_EXTRA": 0}, {"type": "text", "text": "KEEL_TWO"}])";
constexpr std::string_view trialThinking =
    R"([{"type": "thinking", "thinking": "KEEL_ONE", "KEEL_EXTRA": 0}, {"type": "text", "text": "KEEL_TWO"}])";

bool has(std::string_view text, std::string_view part) {
    return text.find(part) != std::string_view::npos;
}

bool showsParts(std::string_view text) {
    return has(text, "KEEL_ONE") && has(text, "KEEL_TWO") && !has(text, "KEEL_EXTRA");
}

/// `others` are more members of the assistant's message, each with a comma after it.
std::string trialWithCall(std::string_view arguments, std::string_view result, std::string_view others = {}) {
    return formatted(R"([{}, {{"role": "assistant", {}"tool_calls": [{{"id": "call00001", "type": "function",
        "function": {{"name": "f", "arguments": {}}}}}]}},
        {{"role": "tool", "tool_call_id": "call00001", "name": "f", "content": {}}}])",
                     trialQuestion, others, arguments, result);
}

/// The shortest conversation in which this role can say something.
std::string trialWith(std::string_view role, std::string_view content) {
    if (role == "tool") return trialWithCall(trialString, content);
    const std::string message = formatted(R"({{"role": "{}", "content": {}}})", role, content);
    if (role == "user") return formatted("[{}]", message);
    if (role == "assistant") return formatted("[{0}, {1}, {0}]", trialQuestion, message);
    return formatted("[{}, {}]", message, trialQuestion);
}

Value with(const Value& object, std::string_view key, Value value) {
    Dict changed = object.dict();
    changed.set(key, std::move(value));
    return changed;
}

/// Arguments that are not the JSON of an object stay as they are, since a model can write such.
Value withArgumentsAsObject(const Value& call) {
    if (const Value function = memberOf(call, "function"); function.asDict() != nullptr) {
        return with(call, "function", withArgumentsAsObject(function));
    }
    const Value arguments = memberOf(call, "arguments");
    if (arguments.asText() == nullptr) return call;
    try {
        const Value parsed = arguments.isTrue() ? jinja::parseJson(arguments.text().view()) : Dict{};
        return parsed.asDict() != nullptr ? with(call, "arguments", parsed) : call;
    } catch (const jinja::LimitError&) {
        throw;
    } catch (const jinja::Error&) {
        return call;
    }
}

Text joinedParts(const Value& parts) {
    Text text;
    for (const Value& part : parts.asSequence()->items) text += memberOf(part, "text").text();
    return text;
}

bool hasThinking(const Value& parts) {
    return std::ranges::any_of(parts.asSequence()->items,
                               [](const Value& part) { return memberOf(part, "type").text().view() == "thinking"; });
}

void moveTextToReasoning(Dict& message) {
    const Value* const content = message.find("content");
    const Value* const reasoning = message.find("reasoning_content");
    const auto isText = [](const Value* value) {
        return value != nullptr && value->asText() != nullptr && value->isTrue();
    };
    if (!isText(content) || !isText(reasoning)) return;
    Text joined = reasoning->text();
    joined += Text{"\n"};
    joined += content->text();
    for (const std::string_view key : {"thinking", "reasoning_content"}) message.set(key, joined);
    message.set("content", Text{});
}

/// As transformers passes a message on: with no nulls, and with its reasoning under the names that templates read.
Dict normalized(const Value& message) {
    Value reasoning;
    for (const std::string_view key : {"reasoning", "thinking", "reasoning_content"}) {
        if (const Value given = memberOf(message, key); isGiven(given)) reasoning = given;
    }
    Dict result;
    if (isGiven(reasoning)) result.set("thinking", reasoning);
    for (const auto& [key, value] : message.dict()) {
        if (isGiven(value)) result.set(key, value);
    }
    if (isGiven(reasoning)) result.set("reasoning_content", reasoning);
    return result;
}

bool hasGaps(const Value& message) {
    const Value calls = memberOf(message, "tool_calls");
    return !isGiven(memberOf(message, "content")) || (isGiven(calls) && !calls.isTrue());
}

bool lacksDescription(const Value& tool) {
    const Value function = memberOf(tool, "function");
    return function.asDict() != nullptr && !isGiven(memberOf(function, "description"));
}

Value withDescription(const Value& tool) {
    return lacksDescription(tool) ? with(tool, "function", with(memberOf(tool, "function"), "description", Text{}))
                                  : tool;
}

}  // namespace

Dialect::Dialect(std::string_view source, jinja::Template parsed, Dict tokens)
    : template_(std::move(parsed)),
      tokens_(std::move(tokens)),
      knowsDeveloper_(has(source, "'developer'") || has(source, "\"developer\"")) {
    const std::string question = trialWith("user", R"("Hello")");
    needsToolList_ = attempt(question, false).empty() && !attempt(question, true).empty();
    takesArgumentsAsText_ = needsArgumentsAsText();
    std::erase_if(rolesWithParts_, [&](const std::string& role) { return !readsParts(role); });
    readsThinkingParts_ = showsParts(attempt(trialWith("assistant", trialThinking), false));
    takesTextBesideReasonedCall_ = takesTextBesideReasonedCall();
}

Text Dialect::render(const Values& messages, const Dict& variables) const {
    const Value* const given = variables.find("tools");
    const Values tools = given != nullptr && given->asSequence() != nullptr ? given->asSequence()->items : Values{};
    const auto renderTranslated = [&](bool fillsGaps) {
        Values all;
        for (const Value& message : messages) all.push_back(translated(message, fillsGaps));
        Dict context = variables;
        for (const auto& [name, token] : tokens_) context.set(name, token);
        context.set("messages", std::move(all));
        if (fillsGaps && !tools.empty()) {
            Values described;
            for (const Value& tool : tools) described.push_back(withDescription(tool));
            context.set("tools", std::move(described));
        }
        return template_.render(context);
    };
    try {
        return renderTranslated(false);
    } catch (const jinja::LimitError&) {
        throw;
    } catch (const jinja::Error&) {
        if (std::ranges::none_of(messages, hasGaps) && std::ranges::none_of(tools, lacksDescription)) throw;
        return renderTranslated(true);
    }
}

Value Dialect::translated(const Value& given, bool fillsGaps) const {
    const Value calls = memberOf(given, "tool_calls");
    Dict message = normalized(fillsGaps && !calls.isTrue() ? with(given, "tool_calls", jinja::None{}) : given);

    const Value written = memberOf(given, "role");
    std::string_view role = written.text().view();
    if (role == "developer" && !knowsDeveloper_) role = "system";
    if (std::ranges::count(knownRoles, role) > 0) message.set("role", Text{role});

    const Value content = memberOf(given, "content");
    if (isListOfParts(content) && hasThinking(content)) {
        if (!readsThinkingParts_)
            jinja::raise("it reads no parts of the type 'thinking'; give reasoning_content instead");
    } else if (isListOfParts(content) && !rolesWithParts_.contains(role)) {
        message.set("content", joinedParts(content));
    }
    if (calls.isTrue() && !takesTextBesideReasonedCall_) moveTextToReasoning(message);
    if (fillsGaps && !isGiven(content)) message.set("content", Text{});

    if (calls.isTrue() && !takesArgumentsAsText_) {
        Values converted;
        for (const Value& call : calls.asSequence()->items) converted.push_back(withArgumentsAsObject(call));
        message.set("tool_calls", std::move(converted));
    }
    return message;
}

std::string Dialect::attempt(const std::string& messages, bool withTools) const {
    const jinja::Budget budget{trialSteps};
    try {
        const Dict variables = usualVariables(withTools ? jinja::parseJson(trialTools) : jinja::None{}, true);
        return std::string{render(jinja::parseJson(messages).asSequence()->items, variables).view()};
    } catch (const jinja::Error&) {
        return {};
    }
}

bool Dialect::needsArgumentsAsText() const {
    const std::string fromObject = attempt(trialWithCall(trialObject, R"("1")"), true);
    const bool readsObject = has(fromObject, "KEEL_VALUE") && !has(fromObject, "{'a': 'KEEL_VALUE'}");
    return !readsObject && has(attempt(trialWithCall(trialString, R"("1")"), true), trialObject);
}

bool Dialect::takesTextBesideReasonedCall() const {
    const auto takes = [&](std::string_view others) {
        return !attempt(trialWithCall(trialString, R"("1")", others), true).empty();
    };
    return takes(R"("content": "A", "reasoning_content": "B", )") ||
           !takes(R"("content": "", "reasoning_content": "B", )");
}

bool Dialect::readsParts(std::string_view role) const {
    bool reads = false;
    for (const bool withTools : {false, true}) {
        if (showsParts(attempt(trialWith(role, trialParts), withTools))) {
            reads = true;
        } else if (has(attempt(trialWith(role, R"("KEEL_ONE")"), withTools), "KEEL_ONE")) {
            return false;
        }
    }
    return reads;
}

Dict usualVariables(Value tools, bool addGenerationPrompt) {
    Dict variables;
    variables.set("tools", std::move(tools));
    variables.set("documents", jinja::None{});
    variables.set("add_generation_prompt", addGenerationPrompt);
    return variables;
}

}  // namespace keel::chat
