/// Include it after every standard header.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "Server/Model.h"

import Keel.Chat;
import Keel.Formats;
import Keel.Models;

namespace keel::server {

struct Usage {
    std::size_t promptTokens = 0;
    std::int64_t cachedTokens = 0;
    std::size_t completionTokens = 0;
};

/// Writes the replies to one request as OpenAI would: whole, or as server-sent events.
class Shapes {
public:
    struct Options {
        Task task = Task::Chat;
        std::size_t choices = 1;
        bool streams = false;
        bool streamsUsage = false;
    };

    Shapes(std::string_view model, Tokenizer tokenizer, const Options& options);

    /// One entry of an answer's `choices`.
    std::string choice(std::size_t index, const Reply& reply);
    std::string answer(std::string_view choices, const Usage& usage) const;

    /// Empty if the part has nothing to show.
    std::string event(std::size_t index, const ReplyPart& part);
    std::string lastEvent(std::size_t index, const Reply& reply);
    std::string endOfStream(const Usage& usage) const;

private:
    /// How much of a choice has been written.
    struct Written {
        std::size_t toolCalls = 0;
        std::size_t characters = 0;
    };

    std::string entry(std::size_t index, const ReplyPart& part, std::string_view finishReason);
    std::string opening();
    std::string eventWith(std::string_view entry) const;
    std::string message(const ReplyPart& part, Written& written) const;
    std::string chatLogProbs(std::span<const LogProbs> tokens) const;
    std::string completionLogProbs(std::span<const LogProbs> tokens, Written& written) const;

    Tokenizer tokenizer_;
    Options options_;
    std::string head_;  ///< The members that every object starts with.
    std::vector<Written> written_;
    bool hasOpened_ = false;
};

}  // namespace keel::server
