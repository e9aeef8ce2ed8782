#include "Chat/Replies/ReplyGrammar.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "Chat/Grammar/SchemaGrammar.h"
#include "Chat/Replies/CallScanner.h"
#include "Chat/Replies/Harmony.h"
#include "Chat/Replies/JsonText.h"
#include "Common/Require.h"

namespace keel::chat {
namespace {

using Symbol = Ebnf::Symbol;

constexpr Notation json;
constexpr Notation xmlValue{.stringOpen = "",
                            .stringClose = "\n</parameter>\n",
                            .forbidden = parameterClose,
                            .allowsPython = true,
                            .valueClose = "\n</parameter>\n",
                            .inner = &json};
constexpr Notation xmlArguments{.objectOpen = "",
                                .objectClose = functionClose,
                                .quotesKeys = false,
                                .keyOpen = parameterOpen,
                                .keyClose = ">\n",
                                .comma = "",
                                .allowsSpace = false,
                                .inner = &xmlValue};

Notation notationOf(const ReplyFormat& format) {
    if (format.syntax == CallSyntax::QwenXml) return xmlArguments;
    if (format.syntax != CallSyntax::Gemma) return json;
    return {.stringOpen = format.quote,
            .stringClose = format.quote,
            .forbidden = format.quote,
            .quotesKeys = false,
            .allowsSpace = false};
}

Symbol argumentsOf(Ebnf& grammar, const Tool& tool, const ReplyFormat& format) try {
    const Symbol arguments = addArguments(grammar, tool.parameters, notationOf(format));
    require(grammar.canMatch(arguments), "no object can match its parameters");
    return arguments;
} catch (const std::invalid_argument& error) {
    refuse("a call of the tool {:.100} cannot be ensured: {}", toJsonString(tool.name), error.what());
}

/// For a syntax that writes names with no quotes.
void requirePlainName(const Tool& tool) {
    require(tool.name.size() <= 128 && tool.name.find_first_of(" \t\n\r{}[]<>") == std::string::npos,
            "the model's calls cannot have the name {:.100}", toJsonString(tool.name));
}

/// One call, as the templates write it, without the markers around it.
Ebnf::Sequence callOf(Ebnf& grammar, const Tool& tool, const ReplyFormat& format) {
    const Symbol arguments = argumentsOf(grammar, tool, format);
    const auto inJson = [&](std::string_view key, const Symbol& end) -> Ebnf::Sequence {
        return {Ebnf::literal(formatted(R"({{"name": {}, "{}": )", toJsonString(tool.name), key)), arguments, end};
    };
    const auto anyId = [&] { return Regex::parse("[a-zA-Z0-9]{9}"); };
    if (format.syntax == CallSyntax::Hermes) return inJson("arguments", Ebnf::literal("}"));
    if (format.syntax == CallSyntax::Llama) return inJson("parameters", Ebnf::literal("}"));
    if (format.syntax == CallSyntax::MistralList) {
        const Regex id = Regex::sequence({Regex::literal(R"(, "id": ")"), anyId(), Regex::literal("\"")});
        return inJson("arguments", grammar.regex(Regex::sequence({Regex::repeat(id, {0, 1}), Regex::literal("}")})));
    }

    requirePlainName(tool);
    if (format.syntax == CallSyntax::Gemma) return {Ebnf::literal(formatted("{}{}", gemmaCall, tool.name)), arguments};
    if (format.syntax == CallSyntax::QwenXml) {
        return {Ebnf::literal(formatted("{}{}>\n", functionOpen, tool.name)), arguments};
    }
    const Regex id = format.callId.empty() ? Regex{} : Regex::sequence({Regex::literal(format.callId), anyId()});
    return {Ebnf::literal(tool.name), grammar.regex(Regex::sequence({id, Regex::literal(format.callArguments)})),
            arguments};
}

Symbol callsOf(Ebnf& grammar, const ReplyRules& rules) {
    const ReplyFormat& format = rules.format;
    Ebnf::Choices choices;
    for (const Tool& tool : rules.tools) choices.push_back(callOf(grammar, tool, format));
    const Symbol call = grammar.rule(std::move(choices));

    const auto list = [&](const std::string& open, const std::string& separator, const std::string& close) {
        Ebnf::Choices lists{{Ebnf::literal(open), call, Ebnf::literal(close)}};
        if (rules.allowsSeveralCalls) {
            const Symbol more = Ebnf::repeated(grammar.rule({{Ebnf::literal(separator), call}}), {.least = 1});
            lists.push_back({Ebnf::literal(open), call, more, Ebnf::literal(close)});
        }
        return grammar.rule(std::move(lists));
    };
    const std::string open(format.callOpen);
    const std::string close(format.callClose);
    switch (format.syntax) {
        // Llama's templates take only one call in a message.
        case CallSyntax::Llama: return grammar.rule({{call}, {Ebnf::literal(open), call}});
        case CallSyntax::MistralList: return list(open + '[', ", ", "]");
        case CallSyntax::Hermes:
        case CallSyntax::QwenXml: return list(open + '\n', '\n' + close + '\n' + open + '\n', '\n' + close);
        default: return list(open, close + open, close);
    }
}

/// Perhaps a message of analysis, and then the answer or one call, since a call's end stops the model.
Symbol harmonyReplyOf(Ebnf& grammar, const std::optional<Symbol>& answer, const ReplyRules& rules) {
    using namespace harmony;
    if (rules.reasoning == ReplyRules::Reasoning::None) {
        if (!answer) refuse("a tool call cannot be required: the prompt has already opened the final answer");
        return grammar.rule({{*answer}});
    }
    Ebnf::Choices types{{Ebnf::literal(message)}, {Ebnf::literal(formatted(" json{}", message))}};
    for (const char* const space : {"", " "})
        types.push_back({Ebnf::literal(formatted("{}{}json{}", space, constrain, message))});
    const Symbol opening = grammar.rule(std::move(types));

    Ebnf::Choices choices;
    if (answer) choices.push_back({Ebnf::literal(formatted("{}final", channel)), opening, *answer});
    for (const Tool& tool : rules.tools) {
        requirePlainName(tool);
        // The model names the recipient after the channel, and its template does so before.
        const std::string callee = formatted(" {}{}{}", recipient, functions, tool.name);
        const Symbol header = grammar.rule({{Ebnf::literal(formatted("{}commentary{}", channel, callee))},
                                            {Ebnf::literal(formatted("{}{}commentary", callee, channel))}});
        choices.push_back({header, opening, argumentsOf(grammar, tool, rules.format)});
    }
    const Symbol last = grammar.rule(std::move(choices));
    Symbol reasoned =
        grammar.rule({{grammar.textWithout(end), Ebnf::literal(formatted("{}{}assistant", end, start)), last}});
    if (rules.reasoning == ReplyRules::Reasoning::IsOpen) return reasoned;
    return grammar.rule({{last}, {Ebnf::literal(analysisOpen), reasoned}});
}

}  // namespace

MaskSpec specOfReply(Ebnf grammar, const std::optional<Symbol>& answer, const ReplyRules& rules) {
    const ReplyFormat& format = rules.format;
    const bool knowsSyntax = format.syntax != CallSyntax::Unknown;
    require(!rules.requiresCall || !rules.tools.empty(), "a tool call is required, but there are no tools");
    require(
        !rules.requiresCall || knowsSyntax,
        "a tool call cannot be required: the chat template writes none as Qwen, Llama 3, Mistral, Gemma or gpt-oss do");
    const std::optional<Symbol> allowed = rules.requiresCall ? std::nullopt : answer;
    require(!allowed || grammar.canMatch(*allowed), "no answer can match the format");

    MaskSpec spec;
    for (const std::string_view marker : rules.markers()) spec.markers.emplace_back(marker);
    if (format.syntax == CallSyntax::Harmony) {
        spec.grammar = grammar.write(harmonyReplyOf(grammar, allowed, rules));
        return spec;
    }

    Ebnf::Choices choices;
    if (allowed) choices.push_back({*allowed});
    if (!rules.tools.empty() && knowsSyntax) choices.push_back({callsOf(grammar, rules)});
    Symbol root = grammar.rule(std::move(choices));
    if (rules.reasoning != ReplyRules::Reasoning::None) {
        // A lead of "1" says that the reasoning is open, and "0" that it is not.
        const Symbol reasoned =
            grammar.rule({{grammar.textWithout(format.reasoningClose),
                           Ebnf::literal(formatted("{}{}", format.reasoningClose, format.afterReasoning)), root}});
        root = grammar.rule({{Ebnf::literal("0"), root},
                             {Ebnf::literal(formatted("0{}", format.reasoningOpen)), reasoned},
                             {Ebnf::literal("1"), reasoned}});
        const bool isOpen = rules.reasoning == ReplyRules::Reasoning::IsOpen;
        spec.lead = isOpen ? "1" : "0";
        spec.opener = isOpen ? "" : format.reasoningOpen;
        spec.leadAfterOpener = "1";
    }
    spec.grammar = grammar.write(root);
    return spec;
}

}  // namespace keel::chat
