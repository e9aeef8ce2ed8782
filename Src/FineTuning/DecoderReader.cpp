module;

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <filesystem>
#include <functional>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Chat/Replies/ReplyFormat.h"
#include "Common/Require.h"
#include "FineTuning/DataFile.h"
#include "FineTuning/StreamingEncoder.h"
#include "Formats/Support/File.h"
#include "Formats/Support/JsonFile.h"

module Keel.FineTuning;

import Keel.Chat;
import Keel.Formats;
import Keel.Models;
import :ExampleReaders;
import :ExampleStore;

namespace keel {
namespace {

using Ids = std::vector<std::int32_t>;

std::size_t sharedStart(const auto& first, const auto& second) {
    return std::ranges::mismatch(first, second).in1 - first.begin();
}

Example learningFrom(std::size_t first, Ids ids) {
    std::vector<bool> learnt(first, false);
    learnt.resize(ids.size(), true);
    return {std::move(ids), std::move(learnt)};
}

/// For ids in which a token spans a prompt and its answer, since the model will be asked with the prompt's own.
void keepApart(const Tokenizer& tokenizer, Ids prompt, const Ids& answer, Ids& ids) {
    prompt.insert(prompt.end(), answer.begin(), answer.end());
    // Some tokenizers put a space ahead of any text, which is not the answer's to teach.
    if (tokenizer.decode(prompt) == tokenizer.decode(ids)) ids = std::move(prompt);
}

ChatPrompt tailOf(const ChatPrompt& prompt, std::size_t start) {
    ChatPrompt tail{prompt.text.substr(start)};
    for (const TextRange& range : prompt.quoted) {
        if (range.end > start) tail.quoted.push_back({std::max(range.begin, start) - start, range.end - start});
    }
    return tail;
}

/// The prompt that asks for an answer, and then the answer. Some templates write that prompt otherwise once it has been
/// answered, as Mistral's gives the system's message only to a last turn of the user's.
ChatPrompt withAnswer(ChatPrompt asking, const ChatPrompt& answered) {
    if (asking.quoted.empty() || asking.quoted.back().end <= sharedStart(asking.text, answered.text)) return answered;

    const TextRange last = asking.quoted.back();
    const std::string ending = asking.text.substr(last.begin);
    const auto endsPrompt = [&](const TextRange& range) {
        return range.end - range.begin == last.end - last.begin &&
               std::string_view{answered.text}.substr(range.begin).starts_with(ending);
    };
    const auto found = std::find_if(answered.quoted.rbegin(), answered.quoted.rend(), endsPrompt);
    require(last.end < asking.text.size() && found != answered.quoted.rend(),
            "the chat template rewrites the messages ahead of an answer, so it does not show where that starts");
    for (const TextRange& range : std::span{found.base(), answered.quoted.end()})
        asking.quoted.push_back({range.begin - found->begin + last.begin, range.end - found->begin + last.begin});
    asking.text += answered.text.substr(found->begin + ending.size());
    return asking;
}

/// Some templates ask for an answer with no reasoning by an empty one, which they leave out once it has been answered.
ChatPrompt withEmptyReasoning(ChatPrompt answered, std::string_view asking, const chat::ReplyFormat& format) {
    if (format.reasoningOpen.empty()) return answered;
    const std::size_t start = asking.rfind(format.reasoningOpen);
    const bool isClosed = chat::ReplyRules::after(asking, format).reasoning == chat::ReplyRules::Reasoning::None;
    if (!isClosed || start > sharedStart(asking, answered.text)) return answered;
    if (std::string_view{answered.text}.substr(start).starts_with(format.reasoningOpen)) return answered;

    answered.text.insert(start, asking.substr(start));
    const std::size_t added = asking.size() - start;
    for (TextRange& range : answered.quoted) {
        if (range.begin >= start) range = {range.begin + added, range.end + added};
    }
    return answered;
}

/// A template takes any role and an answer of null, so these mistakes would pass unseen.
bool isLearnt(const nlohmann::ordered_json& message) {
    constexpr std::array<std::string_view, 6> roles{"system", "developer", "user", "assistant", "tool", "function"};
    const std::string role = message.value("role", "");
    require(std::ranges::count(roles, role) > 0, "a message's role is {}; expected system, user, assistant or tool",
            formats::quote(role));
    const auto field = [&](const char* key) { return message.value(key, nlohmann::ordered_json{}); };
    const auto weight = field("weight");
    require(weight == 0 || weight == 1 || weight.is_null(), "a message's weight is {}; expected 0 or 1", weight.dump());
    if (role != "assistant" || weight == 0) return false;
    require(!field("content").is_null() || !field("tool_calls").empty(), "an answer has no content and calls no tool");
    return true;
}

/// Null if the message makes none. Some templates write no calls, and gpt-oss's writes only a message's first.
nlohmann::ordered_json* nameOfLastCall(nlohmann::ordered_json& message) {
    if (!message.contains("tool_calls") || message["tool_calls"].empty()) return nullptr;
    nlohmann::ordered_json& call = message["tool_calls"].back();
    return call.contains("function") && call["function"].is_object() ? &call["function"]["name"] : &call["name"];
}

/// Adds an answer to the example of the turns before it, if the model reads those as it wrote them.
bool extend(Example& earlier, const Example& later) {
    const std::size_t length = earlier.ids.size();
    if (sharedStart(earlier.ids, later.ids) < length || later.learnt[length - 1]) return false;
    earlier.ids = later.ids;
    earlier.learnt.insert(earlier.learnt.end(), later.learnt.begin() + std::ssize(earlier.learnt), later.learnt.end());
    return true;
}

}  // namespace

DecoderReader::DecoderReader(const ModelFiles& files, const ModelConfig& model, std::int64_t context,
                             const DataOptions& options)
    : prompts_(files, options.chatTemplate),
      now_(options.now),
      context_(context),
      vocabulary_(model.vocabulary),
      ends_(model.stopIds) {
    const JsonValue end = formats::readJsonIfListed(files.tokenizer() / "tokenizer_config.json").optional("eos_token");
    if (const auto id = prompts_.tokenizer().find((end.isObject() ? end["content"] : end).text(""))) {
        // A text must end in a token that generation stops at.
        const bool stops = ends_.empty() || std::ranges::count(ends_, *id) > 0;
        ends_.insert(stops ? ends_.begin() : ends_.end(), *id);
    }
}

Ids DecoderReader::encode(std::string_view text, bool addSpecialTokens) const {
    return prompts_.tokenizer().encode(text, {.addSpecialTokens = addSpecialTokens, .matchSpecialTokens = false});
}

void DecoderReader::end(Ids& ids) const {
    if (!ends_.empty() && (ids.empty() || ids.back() != ends_.front())) ids.push_back(ends_.front());
}

std::vector<Example> DecoderReader::read(const JsonValue& record, std::string_view line) const {
    if (record.optional("messages").exists()) return conversation(line);
    Example example;
    if (record.optional("prompt").exists() || record.optional("completion").exists()) {
        const std::string_view prompt = record["prompt"].text();
        example = completion(prompt, record["completion"].text());
    } else {
        require(record["text"].exists(), "expected 'text', or 'prompt' and 'completion', or 'messages'");
        require(!record["text"].text().empty(), "its text is empty");
        example.ids = encode(record["text"].text(), true);
        end(example.ids);
    }
    require(example.ids.size() > 1 && (example.learnt.empty() || example.learnt.back()), "it has no token to learn");
    requireReadable(example.ids, context_, vocabulary_);
    return {std::move(example)};
}

Example DecoderReader::completion(std::string_view prompt, std::string_view answer) const {
    const Ids given = encode(prompt, true);
    Ids ids = encode(std::string{prompt}.append(answer), true);
    if (sharedStart(given, ids) < given.size()) keepApart(prompts_.tokenizer(), given, encode(answer, false), ids);
    const std::size_t first = sharedStart(given, ids);
    end(ids);
    return learningFrom(first, std::move(ids));
}

Example DecoderReader::answer(const ChatPrompt& before, const ChatPrompt& after, std::string_view source) const {
    const Tokenizer& tokenizer = prompts_.tokenizer();
    const ChatPrompt whole =
        withEmptyReasoning(withAnswer(before, after), before.text, chat::ReplyFormat::detect(source));
    const Ids given = before.encode(tokenizer);
    Ids ids = whole.encode(tokenizer);
    if (sharedStart(given, ids) < given.size() && whole.text.starts_with(before.text))
        keepApart(tokenizer, given, tailOf(whole, before.text.size()).encode(tokenizer), ids);
    const std::size_t first = sharedStart(given, ids);
    Ids ends = ends_;
    for (const std::string_view token : chat::endsOfTurn(source)) {
        if (const auto id = tokenizer.find(token); id && tokenizer.isSpecial(*id)) ends.push_back(*id);
    }
    // What a template puts between turns is never generated.
    const auto stop = std::ranges::find_first_of(ids.begin() + static_cast<std::ptrdiff_t>(first), ids.end(),
                                                 ends.begin(), ends.end());
    if (stop != ids.end()) ids.erase(stop + 1, ids.end());
    require(std::max<std::size_t>(first, 1) < ids.size(), "the chat template gives an answer no tokens");
    requireReadable(ids, context_, vocabulary_);
    return learningFrom(first, std::move(ids));
}

// Each answer is learnt after the very prompt that would ask for it. Most templates leave earlier turns as they were,
// and then those prompts are all the start of one example.
std::vector<Example> DecoderReader::conversation(std::string_view line) const {
    const Conversation whole = Conversation::fromJson(line);  // It says what is wrong with any message.
    auto record = nlohmann::ordered_json::parse(line);
    const nlohmann::ordered_json messages = std::exchange(record["messages"], nlohmann::ordered_json::array());
    const auto render = [&](bool asksForAnswer) {
        return prompts_.chatTemplate().render(Conversation::fromJson(record.dump()), asksForAnswer, now_);
    };

    std::vector<Example> examples;
    for (const auto& message : messages) {
        std::optional<ChatPrompt> before;
        if (isLearnt(message) && !record["messages"].empty()) before = render(true);
        record["messages"].push_back(message);
        if (!before) continue;
        const ChatPrompt after = render(false);
        if (nlohmann::ordered_json* const name = nameOfLastCall(record["messages"].back())) {
            *name = name->get<std::string>() + "_";
            require(render(false).text != after.text,
                    "the chat template leaves out a call of a tool, so it cannot be learnt");
            record["messages"].back() = message;
        }
        Example turn = answer(*before, after, prompts_.chatTemplate().source(whole));
        if (examples.empty() || !extend(examples.back(), turn)) examples.push_back(std::move(turn));
    }
    require(!examples.empty(), "it has no answer of the assistant's to learn");
    return examples;
}

void DecoderReader::cut(tuning::DataFile& file, std::int64_t rows, ExampleStore& pieces) const {
    // Every piece starts as a whole text would.
    Ids start;
    for (const PlacedToken& token : prompts_.tokenizer().encodeWithOffsets("a")) {
        if (token.word) break;
        start.push_back(token.id);
    }
    require(rows >= std::ssize(start), "a context of {} leaves no room for text", rows);
    const std::size_t taken = rows + 1 - start.size();
    const std::size_t overlap = start.empty() ? 1 : 0;  // A piece's first token is not learnt from it.

    Ids ids;  // That no piece has yet.
    const auto cutDownTo = [&](std::size_t most) {
        std::span<const std::int32_t> left = ids;
        while (left.size() > most) {
            const auto part = left.first(std::min(taken, left.size()));
            requireReadable(part, std::ssize(part), vocabulary_);
            Example piece{start};
            piece.ids.insert(piece.ids.end(), part.begin(), part.end());
            pieces.add(piece);
            left = left.subspan(part.size() - overlap);
        }
        ids.erase(ids.begin(), ids.end() - std::ssize(left));
    };
    const auto take = [&](const Ids& more) {
        ids.insert(ids.end(), more.begin(), more.end());
        cutDownTo(taken);
    };
    tuning::StreamingEncoder encoder{[this](std::string_view text) { return encode(text, false); }, take};
    file.forEachBatch([&](std::string_view lines) { encoder.push(lines); });
    encoder.finish();
    end(ids);
    cutDownTo(overlap);
}

}  // namespace keel
