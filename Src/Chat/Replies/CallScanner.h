#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "Chat/Grammar/JsonScanner.h"
#include "Chat/Replies/ReplyFormat.h"

namespace keel::chat {

inline constexpr std::string_view functionOpen = "<function=";
inline constexpr std::string_view functionClose = "</function>";
inline constexpr std::string_view parameterOpen = "<parameter=";
inline constexpr std::string_view parameterClose = "</parameter>";
inline constexpr std::string_view gemmaCall = "call:";

/// Finds where a parameter ends. Its value may be a line of JSON, whose strings can hold the closing tag.
class ParameterScanner {
public:
    /// Takes the text so far, once for each byte after the opening tag.
    bool endsAt(std::string_view text) noexcept {
        if (text.back() == '\n') line_ = {};
        line_.push(text.back());
        return text.ends_with(parameterClose) && !(line_.isInString() && line_.depth() > 0);
    }

private:
    JsonScanner line_;
};

/// Finds where a call ends, or the first byte that shows that it is none. A marker within a string does not end it.
class CallScanner {
public:
    enum class Verdict : std::uint8_t { Open, Ended, NoCall };

    explicit CallScanner(const ReplyFormat& format) : format_(format) {}

    /// Takes what follows the opening marker.
    Verdict push(char byte);
    const std::string& text() const noexcept { return text_; }

private:
    enum class Phase : std::uint8_t { Head, Body, Tail };

    Verdict inHead(char byte);
    Verdict inJson(char byte);
    Verdict inTags();
    Verdict inTail();

    ReplyFormat format_;
    std::string text_;
    Phase phase_ = Phase::Head;
    std::size_t start_ = 0;  ///< Of the head or the tail, past any whitespace.
    JsonScanner json_;
    ParameterScanner parameter_;
    bool hasKey_ = false;
    bool isInValue_ = false;
};

}  // namespace keel::chat
