module;

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

export module Keel.Chat:Query;

import Keel.Formats;
import Keel.Models;
import :Conversation;
import :Grammar;

export namespace keel {

/// A text to continue as it stands. Special tokens in it count as such.
struct RawText {
    std::string text;
    bool addSpecialTokens = true;  ///< Such as a beginning-of-text token, if the tokenizer has one.
};

struct ToolChoice {
    enum class Kind : std::uint8_t { Auto, None, Required };

    Kind kind = Kind::Auto;
    std::string name;  ///< With Required, the one tool to call. By default, any.
    bool allowsSeveral = true;
};

/// What a service is asked.
struct Query {
    using Prompt = std::variant<Conversation, RawText, std::vector<std::int32_t>>;

    /// From the body of one of OpenAI's requests: for a chat if it has `messages`, and for a completion if it has
    /// `prompt`. Throws std::invalid_argument, naming the key. `model`, `stream` and `n` are left to the caller.
    static Query fromJson(std::string_view json);

    Prompt prompt;
    std::optional<std::int64_t> maxTokens;  ///< By default, as many as the context holds.
    DecodingOptions decoding;
    OutputFormat format;
    ToolChoice toolChoice;
    std::vector<std::int32_t> extraStopIds;
    bool ignoresEnd = false;  ///< Whether to go on past the model's own stop tokens, and its template's.

    // As in a Request. The mask is called on the service's thread, and must not wait for the service.

    TokenMask mask;
    std::optional<int> logProbs;
    std::string scope;
};

}  // namespace keel
