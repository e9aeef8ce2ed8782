module;

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <random>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "Chat/Grammar/SchemaGrammar.h"
#include "Chat/Replies/ReplyGrammar.h"
#include "Chat/Replies/ReplyParser.h"
#include "Common/Require.h"

module Keel.Chat;

import Keel.Formats;
import Keel.Models;
import :ReplyPlanner;

namespace keel {
namespace {

chat::ReplyRules rulesOf(const Query& query, std::string_view templateSource, std::string_view prompt) {
    const ToolChoice& choice = query.toolChoice;
    chat::ReplyRules rules;
    if (const auto* const conversation = std::get_if<Conversation>(&query.prompt)) {
        rules = chat::ReplyRules::after(prompt, chat::ReplyFormat::detect(templateSource));
        if (choice.kind != ToolChoice::Kind::None) {
            for (const std::string& tool : conversation->tools()) rules.tools.push_back(chat::Tool::fromJson(tool));
        }
    }
    rules.requiresCall = choice.kind == ToolChoice::Kind::Required;
    rules.allowsSeveralCalls = choice.allowsSeveral;
    rules.hasOutputFormat = query.format.kind != OutputFormat::Kind::Text;
    if (rules.requiresCall && !choice.name.empty()) {
        std::erase_if(rules.tools, [&](const chat::Tool& tool) { return tool.name != choice.name; });
        require(!rules.tools.empty(), "a call of '{:.100}' is required, but there is no such tool", choice.name);
        rules.allowsSeveralCalls = false;
    }
    return rules;
}

}  // namespace

ReplyPlanner::ReplyPlanner(const Tokenizer& tokenizer, std::int64_t vocabulary)
    : masks_(std::make_shared<chat::MaskCompiler>(vocabulary, [tokenizer](std::int32_t id) {
          return chat::VocabularyEntry{tokenizer.bytesOf(id), tokenizer.isSpecial(id)};
      })) {}

ReplyPlan ReplyPlanner::plan(const Query& query, std::span<const std::int32_t> stopIds, std::string_view templateSource,
                             std::string_view prompt) const {
    chat::ReplyRules rules = rulesOf(query, templateSource, prompt);
    TokenMask mask;
    if (rules.isMasked()) {
        chat::Ebnf grammar;
        std::optional<chat::Ebnf::Symbol> answer;
        const auto& [kind, definition] = query.format;
        if (kind == OutputFormat::Kind::JsonSchema) answer = chat::addSchema(grammar, definition);
        if (kind == OutputFormat::Kind::Regex) answer = grammar.finalRegex(chat::Regex::parse(definition));
        chat::MaskSpec spec = chat::specOfReply(std::move(grammar), answer, rules);
        spec.stopIds.assign(stopIds.begin(), stopIds.end());
        mask = masks_->compile(spec);
    }
    std::uint64_t seed = 0;
    if (!rules.tools.empty()) {
        std::random_device device;
        seed = std::uint64_t{device()} << 32 | device();
    }
    return {std::move(mask), chat::ReplyParser(std::move(rules), seed)};
}

struct GrammarCompiler::State {
    ReplyPlanner planner;
    std::vector<std::int32_t> stopIds;
};

GrammarCompiler::GrammarCompiler(const Tokenizer& tokenizer, std::int64_t vocabulary,
                                 std::span<const std::int32_t> stopIds)
    : state_(std::make_shared<State>(State{{tokenizer, vocabulary}, {stopIds.begin(), stopIds.end()}})) {}

TokenMask GrammarCompiler::compile(const OutputFormat& format) const {
    return state_->planner.plan({.prompt = RawText{}, .format = format}, state_->stopIds).mask;
}

}  // namespace keel
