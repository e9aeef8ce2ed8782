// OpenAI's request bodies, with the keys that other servers have added to them.
module;

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <limits>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "Chat/Jinja/Budget.h"
#include "Chat/Jinja/Json.h"
#include "Formats/JsonValue.h"
#include "Formats/Limits.h"
#include "Formats/Support/JsonFile.h"

module Keel.Chat;

import Keel.Formats;
import Keel.Models;

namespace keel {
namespace {

constexpr std::int64_t mostCount = std::numeric_limits<std::int32_t>::max();

std::optional<float> readNumber(const JsonValue& value, double low, double high) {
    return value.exists() ? std::optional{static_cast<float>(value.number(low, high))} : std::nullopt;
}

std::optional<std::int64_t> readCount(const JsonValue& value) {
    return value.exists() ? std::optional{value.integer(0, mostCount)} : std::nullopt;
}

std::vector<std::int32_t> readIds(const JsonValue& list) {
    std::vector<std::int32_t> ids;
    if (!list.exists()) return ids;
    for (const JsonValue& id : list.elements()) {
        ids.push_back(static_cast<std::int32_t>(id.integer(0, formats::maxVocabulary)));
    }
    return ids;
}

/// As at OpenAI, -100 is a ban.
std::vector<TokenBias> readBiases(const JsonValue& object) {
    std::vector<TokenBias> biases;
    for (const auto& [key, value] : object.members()) {
        std::int32_t id = 0;
        const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), id);
        if (error != std::errc{} || end != key.data() + key.size()) value.fail("has a key that is not a token's id");
        const auto bias = static_cast<float>(value.number(-100, 100));
        biases.push_back({{id}, bias == -100 ? -std::numeric_limits<float>::infinity() : bias});
    }
    return biases;
}

DecodingOptions readDecoding(const JsonValue& body) {
    DecodingOptions options{.temperature = readNumber(body.optional("temperature"), 0, 1e6),
                            .topP = readNumber(body.optional("top_p"), 0, 1),
                            .minP = readNumber(body.optional("min_p"), 0, 1),
                            .repetitionPenalty = readNumber(body.optional("repetition_penalty"), 1e-6, 1e6),
                            .presencePenalty = readNumber(body.optional("presence_penalty"), -2, 2),
                            .frequencyPenalty = readNumber(body.optional("frequency_penalty"), -2, 2),
                            .bannedTokens = readIds(body.optional("banned_token_ids")),
                            .minTokens = readCount(body.optional("min_tokens"))};
    if (options.topP == 0) options.topP = std::numeric_limits<float>::min();  // The likeliest token is always kept.
    if (const JsonValue topK = body.optional("top_k"); topK.exists()) {
        options.topK = static_cast<std::int32_t>(std::max<std::int64_t>(topK.integer(-1, mostCount), 0));
    }
    if (const JsonValue seed = body.optional("seed"); seed.exists()) options.seed = seed.bits();
    if (const JsonValue biases = body.optional("logit_bias"); biases.isTruthy()) options.biases = readBiases(biases);
    if (const JsonValue stop = body.optional("stop"); stop.exists()) {
        options.stopStrings.emplace();
        for (const JsonValue& string : stop.isText() ? std::vector{stop} : stop.elements()) {
            if (!string.text().empty()) options.stopStrings->emplace_back(string.text());
        }
    }
    return options;
}

OutputFormat readFormat(const JsonValue& body, std::string_view text) {
    const JsonValue format = body.optional("response_format");
    const std::string_view type = format.exists() ? format["type"].text() : "text";
    if (const JsonValue regex = body.optional("regex"); regex.exists()) {
        if (type != "text") regex.fail("cannot go with a response_format");
        return OutputFormat::regex(std::string{regex.text()});
    }
    if (type == "text") return {};
    if (type == "json_object") return OutputFormat::jsonObject();
    if (type != "json_schema") format["type"].expected(R"("text", "json_object" or "json_schema")");
    if (const JsonValue schema = format["json_schema"]["schema"]; !schema.isObject()) schema.expected("an object");
    // An answer follows the order of the schema's properties, which a JsonValue does not keep.
    const jinja::Budget budget{std::numeric_limits<std::int64_t>::max()};  // For its bound on memory.
    jinja::Value schema = jinja::parseJson(text);
    for (const std::string_view key : {"response_format", "json_schema", "schema"}) {
        schema = jinja::Value{*schema.dict().find(key)};
    }
    return OutputFormat::jsonSchema(std::string{jinja::toJson(schema).view()});
}

ToolChoice readToolChoice(const JsonValue& body) {
    const JsonValue given = body.optional("tool_choice");
    ToolChoice choice{.allowsSeveral = body.optional("parallel_tool_calls").boolean(true)};
    if (given.isObject()) {
        choice.kind = ToolChoice::Kind::Required;
        choice.name = given["function"]["name"].text();
    } else if (given.text("auto") == "required") {
        choice.kind = ToolChoice::Kind::Required;
    } else if (given.text("auto") == "none") {
        choice.kind = ToolChoice::Kind::None;
    } else if (given.text("auto") != "auto") {
        given.expected(R"("auto", "none", "required" or a function)");
    }
    return choice;
}

/// A chat has a switch and a count, and a completion only the count.
std::optional<int> readLogProbs(const JsonValue& body, bool isChat) {
    const JsonValue count = body.optional(isChat ? "top_logprobs" : "logprobs");
    const bool isWanted = isChat ? body.optional("logprobs").boolean(count.isTruthy()) : count.exists();
    if (!isWanted && count.isTruthy()) count.fail("needs logprobs to be true");
    return isWanted ? std::optional{static_cast<int>(count.integer(0, mostAlternatives, 0))} : std::nullopt;
}

Query::Prompt readPrompt(const JsonValue& body, std::string_view text) {
    const JsonValue prompt = body.optional("prompt");
    if (prompt.exists() == body.optional("messages").exists()) body.fail("must have either messages or a prompt");
    if (!prompt.exists()) return Conversation::fromJson(text);
    if (prompt.isArray()) return readIds(prompt);
    return RawText{std::string{prompt.text()}, body.optional("add_special_tokens").boolean(true)};
}

}  // namespace

Query Query::fromJson(std::string_view json) try {
    const JsonValue body = formats::parseJson(json, "the request");
    for (const char* const key : {"functions", "function_call"}) {
        if (body[key].isTruthy()) body[key].unsupported("use tools and tool_choice");
    }
    return {.prompt = readPrompt(body, json),
            .maxTokens = readCount(body.optional("max_completion_tokens").orElse(body.optional("max_tokens"))),
            .decoding = readDecoding(body),
            .format = readFormat(body, json),
            .toolChoice = readToolChoice(body),
            .extraStopIds = readIds(body.optional("stop_token_ids")),
            .ignoresEnd = body.optional("ignore_eos").boolean(false),
            .logProbs = readLogProbs(body, body.optional("messages").exists()),
            .scope = std::string{body.optional("cache_salt").text("")}};
} catch (const std::runtime_error& error) {
    throw std::invalid_argument(error.what());
}

}  // namespace keel
