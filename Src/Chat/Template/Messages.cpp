#include "Chat/Template/Messages.h"

#include <algorithm>
#include <cstddef>

#include "Common/Require.h"
#include "Formats/Support/File.h"

namespace keel::chat {
namespace {

using jinja::SequenceKind;
using jinja::Value;

std::string_view kindOf(const Value& value) {
    if (value.is<jinja::Undefined>()) return "missing";
    if (value.is<jinja::None>()) return "null";
    if (value.is<bool>()) return "a boolean";
    if (value.asText() != nullptr) return value.isTrue() ? "a string" : "an empty string";
    if (value.asSequence() != nullptr) return value.isTrue() ? "a list" : "an empty list";
    return value.asDict() != nullptr ? "an object" : "a number";
}

void requireName(const Value& object, std::string_view key, const std::string& where) {
    requireShape(object.asDict() != nullptr, object, where, "an object");
    const Value name = memberOf(object, key);
    requireShape(name.asText() != nullptr && name.isTrue(), name, formatted("{}.{}", where, key), "a name");
}

void requireTextIfGiven(const Value& object, std::string_view key, const std::string& where) {
    const Value text = memberOf(object, key);
    if (isGiven(text)) requireShape(text.asText() != nullptr, text, formatted("{}.{}", where, key), "a string");
}

void requirePart(const Value& part, const std::string& where) {
    requireName(part, "type", where);
    const Value type = memberOf(part, "type");
    const std::string_view key = type.text().view();
    require(key == "text" || key == "thinking", "{} has the type {}, and Keel takes only 'text' and 'thinking'", where,
            formats::quote(key));
    requireShape(memberOf(part, key).asText() != nullptr, memberOf(part, key), formatted("{}.{}", where, key),
                 "a string");
}

void requireContent(const Value& content, std::string_view role, const std::string& where) {
    if (content.asText() != nullptr || content.is<jinja::None>()) return;
    if (role == "assistant" && content.is<jinja::Undefined>()) return;
    const bool isData = content.asDict() != nullptr || (content.isA(SequenceKind::List) && !isListOfParts(content));
    if (isData && (role == "tool" || role == "ipython")) return;
    requireShape(content.isA(SequenceKind::List), content, where, "a string or a list of parts");
    for (std::size_t i = 0; const Value& part : content.asSequence()->items) {
        requirePart(part, formatted("{}[{}]", where, i++));
    }
}

/// Returns what has the function's name, which transformers lets stand without its wrapper. `where` follows it.
Value requireFunction(const Value& wrapper, std::string& where) {
    const bool isBare =
        wrapper.asDict() == nullptr || (!isGiven(memberOf(wrapper, "function")) && isGiven(memberOf(wrapper, "name")));
    Value function = isBare ? wrapper : memberOf(wrapper, "function");
    if (!isBare) where += ".function";
    requireName(function, "name", where);
    return function;
}

void requireCall(const Value& call, std::string where) {
    requireTextIfGiven(call, "id", where);
    const Value arguments = memberOf(requireFunction(call, where), "arguments");
    requireShape(!isGiven(arguments) || arguments.asText() != nullptr || arguments.asDict() != nullptr, arguments,
                 where + ".arguments", "an object, or a string of JSON");
}

}  // namespace

Value memberOf(const Value& object, std::string_view key) {
    const Value* const found = object.asDict() != nullptr ? object.asDict()->find(key) : nullptr;
    return found != nullptr ? *found : Value{};
}

bool isGiven(const Value& value) noexcept {
    return !value.is<jinja::Undefined>() && !value.is<jinja::None>();
}

bool isListOfParts(const Value& content) {
    return content.isA(SequenceKind::List) && std::ranges::all_of(content.asSequence()->items, [](const Value& part) {
               return memberOf(part, "type").asText() != nullptr;
           });
}

void requireShape(bool holds, const Value& value, const std::string& where, std::string_view expected) {
    if (!holds) refuse("{} is {}; expected {}", where, kindOf(value), expected);
}

void requireMessage(const Value& message, const std::string& where) {
    requireName(message, "role", where);
    requireContent(memberOf(message, "content"), memberOf(message, "role").text().view(), where + ".content");
    for (const std::string_view key : {"name", "tool_call_id", "reasoning_content"})
        requireTextIfGiven(message, key, where);
    const Value calls = memberOf(message, "tool_calls");
    if (!isGiven(calls)) return;
    requireShape(calls.isA(SequenceKind::List), calls, where + ".tool_calls", "a list");
    for (std::size_t i = 0; const Value& call : calls.asSequence()->items) {
        requireCall(call, formatted("{}.tool_calls[{}]", where, i++));
    }
}

void requireTool(const Value& tool, const std::string& where) {
    std::string place = where;
    const Value parameters = memberOf(requireFunction(tool, place), "parameters");
    requireShape(!isGiven(parameters) || parameters.asDict() != nullptr, parameters, place + ".parameters",
                 "an object");
}

}  // namespace keel::chat
