#include "Chat/Replies/ReadCalls.h"

#include <algorithm>
#include <cstddef>
#include <nlohmann/json.hpp>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>

#include "Chat/Grammar/Schema.h"
#include "Chat/Replies/CallScanner.h"
#include "Chat/Replies/JsonText.h"

namespace keel::chat {
namespace {

constexpr std::size_t nowhere = std::string_view::npos;

bool isJson(std::string_view text) {
    // nlohmann would skip a byte order mark, and stop at a null.
    return !text.starts_with('\xEF') && text.find('\0') == nowhere && nlohmann::json::accept(text);
}

bool take(std::string_view& text, std::string_view prefix) {
    text.remove_prefix(std::min(text.find_first_not_of(whitespace), text.size()));
    if (!text.starts_with(prefix)) return false;
    text.remove_prefix(prefix.size());
    return true;
}

/// Takes the marker too.
std::optional<std::string_view> takeUntil(std::string_view& text, std::string_view marker) {
    const std::size_t end = text.find(marker);
    if (end == nowhere) return std::nullopt;
    return std::exchange(text, text.substr(end + marker.size())).substr(0, end);
}

const Tool* toolNamed(std::string_view name, const ReplyRules& rules) {
    const auto found = std::ranges::find(rules.tools, name, &Tool::name);
    return found == rules.tools.end() ? nullptr : &*found;
}

// A damaged call is read as one with no name.

ParsedCall readJsonCall(std::string_view json, const ReplyRules& rules) {
    if (!isJson(json)) return {};
    std::optional<std::string_view> arguments = memberOf(json, "arguments");
    if (!arguments) arguments = memberOf(json, "parameters");
    // With no marker to go by, an answer that merely has a name is not a call.
    if (!arguments && (rules.format.syntax == CallSyntax::Llama || partsOf(json).size() > 2)) return {};
    return {.name = stringOf(memberOf(json, "name").value_or("")).value_or(""),
            .arguments = stringOf(arguments.value_or("")).value_or(std::string(arguments.value_or("{}")))};
}

ParsedCall readMistralCall(std::string_view text, const ReplyFormat& format) {
    const std::string_view head = takeUntil(text, format.callArguments).value_or("");
    return {.name = std::string(trimmed(head.substr(0, head.find("[CALL_ID]")))),
            .arguments = std::string(trimmed(text))};
}

/// Gemma's values are JSON but for their strings and keys.
ParsedCall readGemmaCall(std::string_view text, const ReplyFormat& format) {
    if (!take(text, gemmaCall)) return {};
    const std::size_t brace = std::min(text.find('{'), text.size());
    ParsedCall call{.name = std::string(trimmed(text.substr(0, brace)))};
    text = trimmed(text.substr(brace));
    while (!text.empty()) {
        if (take(text, format.quote)) {
            const std::optional<std::string_view> string = takeUntil(text, format.quote);
            if (!string) return {};
            call.arguments += toJsonString(*string);
            continue;
        }
        const std::size_t end = text.find_first_of("{}[],:");
        if (end == nowhere) return {};
        const std::string_view word = trimmed(text.substr(0, end));
        const bool isKey = text[end] == ':' && !word.empty() && !word.starts_with('"');
        call.arguments += isKey ? toJsonString(word) : std::string(word == "None" ? "null" : word);
        call.arguments += text[end];
        text.remove_prefix(end + 1);
    }
    return call;
}

/// Strings have no quotes here, so only the schema can tell 12 from "12".
std::string typedValue(std::string_view text, int types) {
    std::string_view json = trimmed(text);
    // The templates write these as Python does.
    if (json == "True") json = "true";
    if (json == "False") json = "false";
    if (json == "None") json = "null";
    if (json.starts_with('"') || !isJson(json)) return toJsonString(text);
    const int type = json.starts_with('{')   ? Schema::Object
                     : json.starts_with('[') ? Schema::Array
                                             : Schema::typeOf(Schema::Json::parse(json));
    return (types & Schema::String) && !(types & type) ? toJsonString(text) : std::string(json);
}

std::optional<Schema> schemaOf(const Tool& tool) try {
    return Schema(tool.parameters);
} catch (const std::invalid_argument&) {
    return std::nullopt;  // A call needs no schema unless it is forced.
}

/// Takes the closing tag too. With no such tag, it takes nothing.
std::string_view takeParameter(std::string_view& text) {
    ParameterScanner scanner;
    for (std::size_t end = 1; end <= text.size(); ++end) {
        if (!scanner.endsAt(text.substr(0, end))) continue;
        return std::exchange(text, text.substr(end)).substr(0, end - parameterClose.size());
    }
    return {};
}

ParsedCall readXmlCall(std::string_view text, const ReplyRules& rules) {
    if (!take(text, functionOpen)) return {};
    const Tool* const tool = toolNamed(trimmed(takeUntil(text, ">").value_or("")), rules);
    if (!tool) return {};
    const std::optional<Schema> schema = schemaOf(*tool);

    std::string members;
    while (take(text, parameterOpen)) {
        std::string_view value = takeParameter(text);
        const std::optional<std::string_view> key = takeUntil(value, ">");
        if (!key) return {};
        if (value.starts_with('\n')) value.remove_prefix(1);
        if (value.ends_with('\n')) value.remove_suffix(1);
        const std::string name(trimmed(*key));
        members += members.empty() ? "" : ", ";
        members += toJsonString(name) + ": " + typedValue(value, schema ? schema->typesOfProperty(name) : Schema::Any);
    }
    if (trimmed(text) != functionClose) return {};
    return {.name = tool->name, .arguments = '{' + members + '}'};
}

std::vector<ParsedCall> readUnchecked(std::string_view text, const ReplyRules& rules) {
    switch (rules.format.syntax) {
        case CallSyntax::QwenXml: return {readXmlCall(text, rules)};
        case CallSyntax::Gemma: return {readGemmaCall(text, rules.format)};
        case CallSyntax::MistralNamed: return {readMistralCall(text, rules.format)};
        case CallSyntax::MistralList: break;
        default: return {readJsonCall(text, rules)};
    }
    std::vector<ParsedCall> calls;
    if (!isJson(text)) return calls;
    for (const std::string_view item : partsOf(text)) calls.push_back(readJsonCall(item, rules));
    return calls;
}

}  // namespace

bool isSound(const ParsedCall& call, const ReplyRules& rules) {
    return toolNamed(call.name, rules) && call.arguments.starts_with('{') && isJson(call.arguments);
}

std::vector<ParsedCall> readCalls(std::string_view text, const ReplyRules& rules) {
    std::vector<ParsedCall> calls = readUnchecked(text, rules);
    if (!std::ranges::all_of(calls, [&](const ParsedCall& call) { return isSound(call, rules); })) calls.clear();
    return calls;
}

}  // namespace keel::chat
