#include <simdutf.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Server/JsonText.h"

#include "Server/Shapes.h"

namespace keel::server {
namespace {

std::string_view finishReasonOf(const Reply& reply) {
    if (reply.stopReason == StopReason::MaxTokens || reply.stopReason == StopReason::ContextFull) return R"("length")";
    return reply.toolCalls.empty() ? R"("stop")" : R"("tool_calls")";
}

std::string toJson(const Usage& usage) {
    return formatted(
        R"({{"prompt_tokens":{},"completion_tokens":{},"total_tokens":{},"prompt_tokens_details":{{"cached_tokens":{}}}}})",
        usage.promptTokens, usage.completionTokens, usage.promptTokens + usage.completionTokens, usage.cachedTokens);
}

/// A completion has its tokens as keys, so those that are only part of a character must still differ.
std::string quoteToken(const std::string& bytes) {
    if (simdutf::validate_utf8(bytes.data(), bytes.size())) return quote(bytes);
    std::string spelt = "bytes:";
    for (const unsigned char byte : bytes) spelt += formatted("\\x{:02x}", byte);
    return quote(spelt);
}

}  // namespace

Shapes::Shapes(std::string_view model, Tokenizer tokenizer, const Options& options)
    : tokenizer_(std::move(tokenizer)), options_(options), written_(options.choices) {
    const bool isChat = options.task == Task::Chat;
    const char* const chatObject = options.streams ? "chat.completion.chunk" : "chat.completion";
    head_ = formatted(R"("id":"{}","object":"{}","created":{},"model":{})", newId(isChat ? "chatcmpl" : "cmpl"),
                      isChat ? chatObject : "text_completion", unixSeconds(), quote(model));
}

std::string Shapes::choice(std::size_t index, const Reply& reply) {
    return entry(index, reply, finishReasonOf(reply));
}

std::string Shapes::answer(std::string_view choices, const Usage& usage) const {
    return formatted(R"({{{},"choices":[{}],"usage":{}}})", head_, choices, toJson(usage));
}

std::string Shapes::event(std::size_t index, const ReplyPart& part) {
    if (part.text.empty() && part.reasoning.empty() && part.toolCalls.empty() && part.logProbs.empty()) return {};
    return opening() + eventWith(entry(index, part, "null"));
}

std::string Shapes::lastEvent(std::size_t index, const Reply& reply) {
    return opening() + eventWith(entry(index, {}, finishReasonOf(reply)));
}

std::string Shapes::endOfStream(const Usage& usage) const {
    return (options_.streamsUsage ? formatted("data: {}\n\n", answer("", usage)) : "") + "data: [DONE]\n\n";
}

/// OpenAI's client needs each choice of a chat to start in order, with an event that has only its role.
std::string Shapes::opening() {
    if (std::exchange(hasOpened_, true) || options_.task != Task::Chat) return {};
    std::string events;
    for (std::size_t index = 0; index < options_.choices; ++index) {
        events += eventWith(formatted(
            R"({{"index":{},"delta":{{"role":"assistant","content":""}},"logprobs":null,"finish_reason":null}})",
            index));
    }
    return events;
}

std::string Shapes::eventWith(std::string_view entry) const {
    return formatted("data: {{{},\"choices\":[{}]{}}}\n\n", head_, entry,
                     options_.streamsUsage ? R"(,"usage":null)" : "");
}

std::string Shapes::entry(std::size_t index, const ReplyPart& part, std::string_view finishReason) {
    Written& written = written_[index];
    const bool isChat = options_.task == Task::Chat;
    const char* const chatKey = options_.streams ? "delta" : "message";
    std::string logProbs = "null";
    if (!part.logProbs.empty())
        logProbs = isChat ? chatLogProbs(part.logProbs) : completionLogProbs(part.logProbs, written);
    return formatted(R"({{"index":{},"{}":{},"logprobs":{},"finish_reason":{}}})", index, isChat ? chatKey : "text",
                     isChat ? message(part, written) : quote(part.text), logProbs, finishReason);
}

std::string Shapes::message(const ReplyPart& part, Written& written) const {
    std::string members = options_.streams ? "" : R"("role":"assistant")";
    if (!options_.streams || !part.text.empty())
        addEntry(members, R"("content":)" + (part.text.empty() && !part.toolCalls.empty() ? "null" : quote(part.text)));
    if (!part.reasoning.empty()) addEntry(members, R"("reasoning_content":)" + quote(part.reasoning));
    if (!part.toolCalls.empty()) {
        const std::string calls = listOf(part.toolCalls, [&](const ToolCall& call) {
            return formatted(R"({{{}"id":{},"type":"function","function":{{"name":{},"arguments":{}}}}})",
                             options_.streams ? formatted(R"("index":{},)", written.toolCalls++) : "", quote(call.id),
                             quote(call.name), quote(call.arguments));
        });
        addEntry(members, formatted(R"("tool_calls":[{}])", calls));
    }
    return '{' + members + '}';
}

std::string Shapes::chatLogProbs(std::span<const LogProbs> tokens) const {
    const auto membersOf = [&](const TokenLogProb& token) {
        const std::string bytes = tokenizer_.bytesOf(token.id);
        return formatted(R"("token":{},"logprob":{},"bytes":[{}])", quoteToken(bytes), finiteLogProb(token.logProb),
                         listOf(bytes, [](unsigned char byte) { return std::to_string(byte); }));
    };
    const std::string content = listOf(tokens, [&](const LogProbs& token) {
        return formatted(
            R"({{{},"top_logprobs":[{}]}})", membersOf(token.chosen),
            listOf(token.likeliest, [&](const TokenLogProb& other) { return '{' + membersOf(other) + '}'; }));
    });
    return formatted(R"({{"content":[{}],"refusal":null}})", content);
}

std::string Shapes::completionLogProbs(std::span<const LogProbs> tokens, Written& written) const {
    const auto memberOf = [&](const TokenLogProb& token) {
        return formatted("{}:{}", quoteToken(tokenizer_.bytesOf(token.id)), finiteLogProb(token.logProb));
    };
    std::string texts;
    std::string logProbs;
    std::string likeliest;
    std::string offsets;
    for (const LogProbs& token : tokens) {
        const std::string bytes = tokenizer_.bytesOf(token.chosen.id);
        addEntry(texts, quoteToken(bytes));
        addEntry(logProbs, formatted("{}", finiteLogProb(token.chosen.logProb)));
        addEntry(likeliest, '{' + listOf(token.likeliest, memberOf) + '}');
        addEntry(offsets, std::to_string(written.characters));
        written.characters += simdutf::count_utf8(bytes.data(), bytes.size());
    }
    return formatted(R"({{"tokens":[{}],"token_logprobs":[{}],"top_logprobs":[{}],"text_offset":[{}]}})", texts,
                     logProbs, likeliest, offsets);
}

}  // namespace keel::server
