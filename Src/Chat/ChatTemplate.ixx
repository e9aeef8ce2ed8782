module;

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

export module Keel.Chat:ChatTemplate;

import Keel.Formats;
import :Conversation;

export namespace keel {

/// A conversation as the model reads it.
struct ChatPrompt {
    std::string text;
    std::vector<TextRange> quoted;  ///< The parts that came from messages and tools, in order.

    /// Only the template's own text can become a special token.
    std::vector<std::int32_t> encode(const Tokenizer& tokenizer) const { return tokenizer.encodeQuoting(text, quoted); }
};

/// A model's Jinja template, which gives what transformers' apply_chat_template gives. Copies share it, and any number
/// of threads may use one at once.
class ChatTemplate {
public:
    /// From chat_template.jinja or tokenizer_config.json. Nothing if the model has no template. One that Keel cannot
    /// run throws std::runtime_error, which names the file, the line and what is lacking.
    static std::optional<ChatTemplate> find(const ModelFiles& files);
    /// This template in place of the folder's, which still names the special tokens.
    ChatTemplate(const ModelFiles& files, std::string_view source);

    /// Throws std::invalid_argument if the template refuses the conversation, or goes past a limit with it. Some
    /// templates write the date, and `now` then stands in for the clock.
    ChatPrompt render(const Conversation& conversation, bool addGenerationPrompt = true,
                      std::optional<std::chrono::local_seconds> now = {}) const;

    /// Of the template that this conversation would get. A folder may have a second, for conversations with tools.
    std::string_view source(const Conversation& conversation = {}) const noexcept;
    /// The folder's eos_token, or nothing.
    std::string_view endToken() const noexcept;

private:
    struct State;
    explicit ChatTemplate(std::shared_ptr<const State> state) noexcept;

    std::shared_ptr<const State> state_;
};

}  // namespace keel
