#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "Formats/JsonValue.h"

namespace keel::formats {

/// Turns tokens back into text, one at a time: the "decoder" of a tokenizer.json. Tokens are edited, their bytes are
/// gathered into characters, they are edited again, and the whole may lose its first character. A file whose steps do
/// not fit that order is refused.
class Decoder {
public:
    /// The caller's memory of one sequence. At the start of a text it is empty and false.
    struct State {
        std::string& pending;  ///< Bytes or text whose meaning depends on the next token.
        bool& started;         ///< Something has been written.
    };
    using Edit = std::function<void(std::string& token, bool isFirst)>;

    explicit Decoder(const JsonValue& json);

    /// Adds a last step, transformers' own, which takes out the spaces before punctuation and in contractions. Fails,
    /// naming the setting that asked for it, if this decoder gathers bytes.
    void tidySpaces(const JsonValue& setting);

    /// Appends the text that this token settles, which is valid UTF-8.
    void push(std::string_view token, State state, std::string& text) const;
    /// Appends what was held back.
    void settle(State state, std::string& text) const;
    /// What the token adds in the middle of a text, before bytes are gathered into characters.
    std::string bytesOf(std::string_view token) const;

private:
    enum class Bytes : std::uint8_t { None, Spelt, Fallback };

    void add(const JsonValue& json);
    void addAfterJoining(const JsonValue& json);
    void write(std::string token, State state, std::string& text) const;

    std::vector<Edit> editsBeforeBytes_;
    Bytes bytes_ = Bytes::None;
    std::vector<Edit> edits_;
    bool tidies_ = false;
    bool treatsFirstTokenApart_ = false;
    bool joined_ = false;        ///< The steps so far leave one token, which is the whole text.
    std::string strippedStart_;  ///< The character that the whole loses if it starts with it.
};

}  // namespace keel::formats
