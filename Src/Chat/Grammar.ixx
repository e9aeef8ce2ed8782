module;

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>

export module Keel.Chat:Grammar;

import Keel.Formats;
import Keel.Models;

export namespace keel {

/// What an answer must look like.
struct OutputFormat {
    enum class Kind : std::uint8_t { Text, JsonSchema, Regex };

    static OutputFormat jsonObject() { return jsonSchema(R"({"type": "object"})"); }
    static OutputFormat jsonSchema(std::string schema) { return {Kind::JsonSchema, std::move(schema)}; }
    /// The whole answer must match.
    static OutputFormat regex(std::string pattern) { return {Kind::Regex, std::move(pattern)}; }

    Kind kind = Kind::Text;
    std::string definition;
};

/// Turns formats into masks for one model, and remembers the latest. Any number of threads may use one at once.
class GrammarCompiler {
public:
    /// `vocabulary` is the model's. A stop token is allowed only where the answer may end.
    GrammarCompiler(const Tokenizer& tokenizer, std::int64_t vocabulary, std::span<const std::int32_t> stopIds);

    /// A mask for one request at a time, or none for plain text. A format that is damaged, too large, or asks for what
    /// a mask cannot ensure throws std::invalid_argument, which names the cause.
    TokenMask compile(const OutputFormat& format) const;

private:
    struct State;
    std::shared_ptr<State> state_;
};

}  // namespace keel
