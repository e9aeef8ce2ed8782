module;

#include <cstdint>
#include <exception>
#include <optional>
#include <string>
#include <vector>

export module Keel.Chat:PromptEncoder;

import Keel.Formats;
import :ChatTemplate;
import :Query;

export namespace keel {

/// A model's tokenizer and chat template. It needs no weights, and any number of threads may use one at once.
class PromptEncoder {
public:
    /// `chatTemplate` is Jinja, in place of the folder's. If the folder's own cannot be read, only conversations fail.
    explicit PromptEncoder(const ModelFiles& files, const std::optional<std::string>& chatTemplate = {});

    /// A conversation ends with what prompts the assistant's turn.
    std::vector<std::int32_t> encode(const Query::Prompt& prompt) const;

    const Tokenizer& tokenizer() const noexcept { return tokenizer_; }
    bool hasChatTemplate() const noexcept { return template_ || whyNoTemplate_; }
    /// Throws std::invalid_argument if the model has none.
    const ChatTemplate& chatTemplate() const;

private:
    Tokenizer tokenizer_;
    std::optional<ChatTemplate> template_;
    std::exception_ptr whyNoTemplate_;
};

}  // namespace keel
