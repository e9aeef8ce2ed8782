#include "ReplyTargets.h"

#include <cstddef>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "Chat/Grammar/SchemaGrammar.h"
#include "Chat/Replies/ReplyGrammar.h"
#include "Chat/Replies/ReplyParser.h"

namespace keel::test {
namespace {

using namespace chat;

void ensure(bool holds, const char* claim) {
    if (!holds) throw std::logic_error(claim);
}

ReplyRules rulesOf(std::string_view source, std::string_view parameters) {
    ReplyRules rules = ReplyRules::after("", ReplyFormat::detect(source));
    rules.tools = {{"f", std::string(parameters)}};
    return rules;
}

ParsedReply parseInPieces(const ReplyRules& rules, std::string_view reply, std::size_t length) {
    ReplyParser parser(rules);
    ParsedReply whole;
    for (std::size_t at = 0; at < reply.size() + length; at += length) {
        const ParsedReply part = at < reply.size() ? parser.push(reply.substr(at, length)) : parser.finish();
        whole.text += part.text;
        whole.reasoning += part.reasoning;
        whole.calls.insert(whole.calls.end(), part.calls.begin(), part.calls.end());
    }
    return whole;
}

/// Takes random bytes that the mask allows. Nothing if that does not soon end.
std::optional<std::string> sample(MaskSpec spec) {
    constexpr std::int32_t stopId = 256;
    static MaskCompiler compiler(stopId + 1, [](std::int32_t id) {
        return VocabularyEntry{std::string(id < stopId ? 1 : 0, static_cast<char>(id))};
    });
    spec.stopIds = {stopId};
    const Mask mask = compiler.compile(spec);
    std::minstd_rand random;
    for (std::vector<std::int32_t> ids; ids.size() < 100;) {
        std::vector<std::uint32_t> bits(stopId / 32 + 1, ~0U);
        mask(ids, bits);
        std::vector<std::int32_t> allowed;
        for (std::int32_t id = 0; id <= stopId; ++id) {
            if (bits[static_cast<std::size_t>(id / 32)] >> id % 32 & 1) allowed.push_back(id);
        }
        ensure(!allowed.empty(), "a mask leads to no dead end");
        if (allowed.back() == stopId) return std::string(ids.begin(), ids.end());
        ids.push_back(allowed[random() % allowed.size()]);
    }
    return std::nullopt;
}

/// Only Keel's own checks may refuse: xgrammar must take whatever passes them.
std::optional<std::string> sampleUnlessRefused(const auto& makeSpec) {
    MaskSpec spec;
    try {
        spec = makeSpec(Ebnf{});
    } catch (const std::invalid_argument&) {
        return std::nullopt;
    }
    try {
        return sample(spec);
    } catch (const std::invalid_argument& error) {
        throw std::logic_error(error.what());
    }
}

}  // namespace

void parseReply(std::string_view bytes) {
    for (const std::string_view source : {R"(<think><tool_call>"arguments": )", "<tool_call><function=<parameter=",
                                          R"(ipython"parameters": )", "[TOOL_CALLS]", "[THINK][TOOL_CALLS][ARGS]",
                                          "<|channel>thought<|tool_call>call:", "<|channel|><|message|>"}) {
        const ReplyRules rules = rulesOf(source, R"({"properties": {"s": {"type": "string"}}})");
        const ParsedReply reply = parseInPieces(rules, bytes, bytes.size() + 1);
        ensure(reply == parseInPieces(rules, bytes, 3), "splits make no difference");
        const std::string_view opener = rules.format.syntax == CallSyntax::Harmony ? "<|" : rules.format.reasoningOpen;
        const bool mayReason = !opener.empty() && bytes.find(opener) != bytes.npos;
        ensure(!reply.calls.empty() || mayReason || reply.text == bytes, "no text is lost");
        for (const ParsedCall& call : reply.calls) ensure(nlohmann::json::accept(call.arguments), "arguments are JSON");
    }
}

void compileFormat(std::string_view bytes) {
    const std::optional<std::string> json = sampleUnlessRefused([&](Ebnf grammar) {
        const Ebnf::Symbol answer = addSchema(grammar, bytes);
        return specOfReply(grammar, answer, {});
    });
    ensure(!json || nlohmann::json::accept(*json), "an answer is JSON");

    sampleUnlessRefused([&](Ebnf grammar) {
        const Ebnf::Symbol answer = grammar.finalRegex(Regex::parse(bytes));
        return specOfReply(grammar, answer, {});
    });

    for (const std::string_view source :
         {"<tool_call><function=<parameter=", "<|tool_call>call:", "<|channel|><|message|>"}) {
        ReplyRules rules = rulesOf(source, bytes);
        rules.requiresCall = true;
        const auto call = sampleUnlessRefused([&](const Ebnf& grammar) { return specOfReply(grammar, {}, rules); });
        ensure(!call || !parseInPieces(rules, *call, 1).calls.empty(), "a forced call can be read");
    }
}

}  // namespace keel::test
