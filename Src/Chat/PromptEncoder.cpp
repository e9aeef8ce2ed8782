module;

#include <cstdint>
#include <exception>
#include <filesystem>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

#include "Common/Require.h"

module Keel.Chat;

import Keel.Formats;

namespace keel {

PromptEncoder::PromptEncoder(const ModelFiles& files, const std::optional<std::string>& chatTemplate)
    : tokenizer_(files.tokenizer()) {
    if (chatTemplate) {
        template_.emplace(files, *chatTemplate);
        return;
    }
    try {
        template_ = ChatTemplate::find(files);
    } catch (const std::runtime_error&) {
        whyNoTemplate_ = std::current_exception();
    }
}

std::vector<std::int32_t> PromptEncoder::encode(const Query::Prompt& prompt) const {
    if (const auto* const conversation = std::get_if<Conversation>(&prompt)) {
        return chatTemplate().render(*conversation).encode(tokenizer_);
    }
    if (const auto* const raw = std::get_if<RawText>(&prompt)) {
        return tokenizer_.encode(raw->text, {.addSpecialTokens = raw->addSpecialTokens});
    }
    return std::get<std::vector<std::int32_t>>(prompt);
}

const ChatTemplate& PromptEncoder::chatTemplate() const {
    if (whyNoTemplate_) std::rethrow_exception(whyNoTemplate_);
    if (!template_) refuse("the model has no chat template, so it can only continue a text");
    return *template_;
}

}  // namespace keel
