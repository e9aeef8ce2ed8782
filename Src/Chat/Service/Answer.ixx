module;

#include <chrono>
#include <cstdint>
#include <exception>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "Chat/Replies/ReplyParser.h"
#include "Chat/Service/StopStrings.h"

module Keel.Chat:Answer;

import Keel.Formats;
import Keel.Models;
import :Exchange;
import :Reply;

namespace keel {

/// One query on the service's thread: its request, and the way from its tokens to its reply.
class Answer {
public:
    struct Reading {
        Tokenizer tokenizer;
        bool continuesText = false;
        std::vector<std::string> stopStrings;
        std::int64_t unstoppedTokens = 0;  ///< Stop strings are ignored in this many at the start.
        chat::ReplyParser parser;
    };

    /// The request must name its stop tokens.
    Answer(Request request, Reading reading, std::shared_ptr<Exchange> exchange);
    Answer(const Answer&) = delete;
    Answer& operator=(const Answer&) = delete;
    ~Answer();

    /// Its mask refers to this answer, and throws nothing: a failure ends this request alone.
    const Request& request() const noexcept { return request_; }
    std::int64_t tokens() const noexcept { return tokens_; }
    /// Of the prompt's. None if the request never started.
    std::int64_t cachedTokens(const Completion& completion) const noexcept;
    /// Whether further tokens would be wasted.
    bool wantsToEnd() const noexcept;

    /// `logProbs` has the token's, if the request asks for them.
    void take(std::int32_t id, std::span<const LogProbs> logProbs);
    /// Shows the readers what has been taken.
    void publish();
    void complete(const Completion& completion);
    void fail(std::exception_ptr error) noexcept;

private:
    using Clock = std::chrono::steady_clock;

    void keep(const chat::ParsedReply& parsed);

    Request request_;
    Tokenizer tokenizer_;
    StreamingDecoder decoder_;
    chat::StopStrings stopStrings_;
    std::int64_t unstoppedTokens_;
    chat::ReplyParser parser_;
    std::shared_ptr<Exchange> exchange_;
    std::exception_ptr maskError_;
    ReplyPart unpublished_;
    std::int64_t tokens_ = 0;
    Clock::time_point submitted_ = Clock::now();
    Clock::time_point firstToken_ = submitted_;
    Clock::time_point lastToken_ = submitted_;
};

}  // namespace keel
