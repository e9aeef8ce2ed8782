/// gpt-oss's format. A reply is a series of messages, each of which is a header, <|message|>, a body and an end. The
/// header names a channel, and for a call a recipient.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "Chat/Grammar/JsonScanner.h"
#include "Chat/Replies/ReplyFormat.h"
#include "Chat/Replies/ReplyParser.h"

namespace keel::chat::harmony {

inline constexpr std::string_view start = "<|start|>";
inline constexpr std::string_view channel = "<|channel|>";
inline constexpr std::string_view constrain = "<|constrain|>";
inline constexpr std::string_view message = "<|message|>";
inline constexpr std::string_view end = "<|end|>";  ///< Of a message that another follows.
inline constexpr std::string_view endOfCall = "<|call|>";
inline constexpr std::string_view endOfAnswer = "<|return|>";

inline constexpr std::string_view recipient = "to=";
inline constexpr std::string_view functions = "functions.";
inline constexpr std::string_view analysisOpen = "<|channel|>analysis<|message|>";

/// As a ReplyParser, but it gives calls no ids. The analysis channel is reasoning, and any other is text.
class Parser {
public:
    explicit Parser(ReplyRules rules);

    ParsedReply push(std::string_view text);
    ParsedReply finish();

private:
    enum class Body : std::uint8_t { Text, Reasoning, Call };

    void inHeader(char byte);
    void openBody();
    void inBody(char byte);
    /// What looked like an end and a header is only more of the body.
    void rejectHeader();
    void closeBody();
    void emit(Body body, std::string_view bytes);

    ReplyRules rules_;
    bool isInHeader_;
    Body body_;
    std::string_view ending_;  ///< Of the body before the header that is under way.
    std::string header_;
    std::string held_;  ///< All of a call's body, or what may be the start of another's end.
    std::string callee_;
    JsonScanner arguments_;
    bool hasCalled_ = false;
    bool isBodyNew_ = true;
    bool hasText_ = false;
    bool hasReasoning_ = false;
    ParsedReply out_;
};

}  // namespace keel::chat::harmony
