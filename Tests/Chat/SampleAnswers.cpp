// Walks masks at random, for check_answers.py. The first line of input is the vocabulary, and each other line is a
// request. Each request gets one line of output.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <iostream>
#include <nlohmann/json.hpp>
#include <optional>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "Chat/Grammar/SchemaGrammar.h"
#include "Chat/Replies/ReplyGrammar.h"
#include "Chat/Replies/ReplyParser.h"

using namespace keel::chat;
using Json = nlohmann::json;

namespace {

constexpr std::int32_t stopId = 0;
constexpr std::size_t mostTokens = 1500;

struct Token : VocabularyEntry {
    bool closes = false;  ///< Such tokens grow likelier as an answer goes on, so that it ends.
};

ReplyRules rulesOf(const Json& request) {
    ReplyRules rules =
        ReplyRules::after(request.value("prompt", ""), ReplyFormat::detect(request.value("template", "")));
    for (const std::string tool : request.value("tools", Json::array())) rules.tools.push_back(Tool::fromJson(tool));
    rules.hasOutputFormat = request.contains("schema") || request.contains("regex");
    rules.requiresCall = !rules.hasOutputFormat;
    rules.allowsSeveralCalls = request.value("several", true);
    return rules;
}

MaskSpec specOf(const Json& request, const ReplyRules& rules) {
    Ebnf grammar;
    std::optional<Ebnf::Symbol> answer;
    if (request.contains("schema")) answer = addSchema(grammar, request["schema"].get<std::string>());
    if (request.contains("regex")) answer = grammar.finalRegex(Regex::parse(request["regex"].get<std::string>()));
    MaskSpec spec = specOfReply(grammar, answer, rules);
    spec.stopIds = {stopId};
    return spec;
}

/// Nothing if the answer is too long.
std::optional<std::string> walk(Mask& mask, const std::vector<Token>& tokens, std::mt19937& random) {
    std::vector<std::int32_t> ids;
    std::string text;
    while (ids.size() < mostTokens) {
        std::vector<std::uint32_t> bits((tokens.size() + 31) / 32, ~0U);
        mask(ids, bits);
        std::vector<std::int32_t> allowed;
        std::vector<std::int32_t> closing;
        for (std::size_t id = 0; id < tokens.size(); ++id) {
            if ((bits[id / 32] >> id % 32 & 1) == 0) continue;
            allowed.push_back(static_cast<std::int32_t>(id));
            if (tokens[id].closes) closing.push_back(static_cast<std::int32_t>(id));
        }
        if (allowed.empty()) throw std::runtime_error("no token may follow " + text);
        const bool hurries = !closing.empty() && random() % 100 < std::min<std::size_t>(10 + ids.size(), 75);
        const std::vector<std::int32_t>& choices = hurries ? closing : allowed;
        ids.push_back(choices[random() % choices.size()]);
        if (ids.back() == stopId) return text;
        text += tokens[static_cast<std::size_t>(ids.back())].bytes;
    }
    return std::nullopt;
}

Json bytesOf(const std::string& text) {
    return std::vector<unsigned char>(text.begin(), text.end());
}

Json answer(const Json& request, MaskCompiler& compiler, const std::vector<Token>& tokens, std::mt19937& random) try {
    const ReplyRules rules = rulesOf(request);
    Mask mask = compiler.compile(specOf(request, rules));
    Json answers = Json::array();
    for (int i = 0; i < request["count"]; ++i) {
        const std::optional<std::string> text = walk(mask, tokens, random);
        if (!text) continue;
        ReplyParser parser(rules);
        ParsedReply reply = parser.push(*text);
        const ParsedReply rest = parser.finish();
        reply.text += rest.text;
        reply.calls.insert(reply.calls.end(), rest.calls.begin(), rest.calls.end());
        Json calls = Json::array();
        for (const ParsedCall& call : reply.calls) calls.push_back({call.name, bytesOf(call.arguments)});
        answers.push_back({{"text", bytesOf(reply.text)}, {"reasoned", !reply.reasoning.empty()}, {"calls", calls}});
    }
    return {{"answers", answers}};
} catch (const std::invalid_argument& error) {
    return {{"refusal", error.what()}};
}

}  // namespace

int main() try {
    std::string line;
    std::getline(std::cin, line);
    std::vector<Token> tokens;
    for (const Json& token : Json::parse(line)) {
        const auto bytes = token["bytes"].get<std::vector<unsigned char>>();
        tokens.push_back({{{bytes.begin(), bytes.end()}, token["special"]}, token["closes"]});
    }
    MaskCompiler compiler(std::ssize(tokens), [&](std::int32_t id) -> VocabularyEntry {
        const Token& token = tokens[static_cast<std::size_t>(id)];
        return {token.bytes, token.isSpecial};
    });
    std::mt19937 random(1);
    while (std::getline(std::cin, line)) {
        std::cout
            << answer(Json::parse(line), compiler, tokens, random).dump(-1, ' ', true, Json::error_handler_t::replace)
            << std::endl;
    }
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
