module;

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "Chat/Replies/ReplyParser.h"
#include "Chat/Service/StopStrings.h"

module Keel.Chat;

import Keel.Formats;
import Keel.Models;
import :Answer;
import :Exchange;

namespace keel {

Answer::Answer(Request request, Reading reading, std::shared_ptr<Exchange> exchange)
    : request_(std::move(request)),
      tokenizer_(std::move(reading.tokenizer)),
      decoder_(tokenizer_, {.skipSpecialTokens = false, .continues = reading.continuesText}),
      stopStrings_(std::move(reading.stopStrings)),
      unstoppedTokens_(reading.unstoppedTokens),
      parser_(std::move(reading.parser)),
      exchange_(std::move(exchange)) {
    if (!request_.mask) return;
    request_.mask = [this, mask = std::make_shared<TokenMask>(std::move(request_.mask))](
                        std::span<const std::int32_t> generated, std::span<std::uint32_t> allowed) {
        try {
            (*mask)(generated, allowed);
        } catch (...) {
            maskError_ = std::current_exception();
            std::ranges::fill(allowed, 0);
        }
    };
}

Answer::~Answer() = default;

std::int64_t Answer::cachedTokens(const Completion& completion) const noexcept {
    return completion.prefilledTokens > 0 ? std::ssize(request_.prompt) - completion.prefilledTokens : 0;
}

bool Answer::wantsToEnd() const noexcept {
    return stopStrings_.hasStopped() || exchange_->isCancelled();
}

void Answer::take(std::int32_t id, std::span<const LogProbs> logProbs) {
    if (stopStrings_.hasStopped()) return;  // A pass that checks drafts may have got further.
    lastToken_ = Clock::now();
    if (++tokens_ == 1) firstToken_ = lastToken_;
    unpublished_.ids.push_back(id);
    unpublished_.logProbs.insert(unpublished_.logProbs.end(), logProbs.begin(), logProbs.end());

    if (std::ranges::count(request_.stopIds.value(), id) > 0) return;
    if (!tokenizer_.isSpecial(id) || parser_.isMarker(tokenizer_.bytesOf(id))) keep(parser_.push(decoder_.push(id)));
}

void Answer::publish() {
    if (!unpublished_.empty()) exchange_->add(std::exchange(unpublished_, {}));
}

void Answer::complete(const Completion& completion) {
    if (maskError_) return fail(maskError_);
    if (completion.stopReason == StopReason::NotFinite && !stopStrings_.hasStopped()) {
        return fail(std::make_exception_ptr(
            std::runtime_error("the model's logits are not finite: its weights are damaged, or it overflows fp16")));
    }
    keep(parser_.push(decoder_.finish()));
    keep(parser_.finish());
    unpublished_.text += stopStrings_.finish();

    const auto secondsTo = [this](Clock::time_point time) {
        return std::chrono::duration<double>(time - submitted_).count();
    };
    Reply outcome;
    outcome.stopReason = stopStrings_.hasStopped() ? StopReason::StopString : completion.stopReason;
    outcome.cachedTokens = cachedTokens(completion);
    outcome.promptIds = request_.prompt;
    outcome.seed = request_.sampling.seed;
    outcome.draftedTokens = completion.draftedTokens;
    outcome.acceptedTokens = std::clamp<std::int64_t>(tokens_ - 1, 0, completion.acceptedTokens);
    outcome.secondsToFirstToken = secondsTo(firstToken_);
    outcome.secondsToLastToken = secondsTo(lastToken_);
    exchange_->complete(unpublished_, std::move(outcome));
}

void Answer::fail(std::exception_ptr error) noexcept {
    exchange_->fail(std::move(error));
}

/// Stop strings are meant for the text, and would only spoil reasoning or a call.
void Answer::keep(const chat::ParsedReply& parsed) {
    if (stopStrings_.hasStopped()) return;
    unpublished_.text += tokens_ > unstoppedTokens_ ? stopStrings_.push(parsed.text) : parsed.text;
    unpublished_.reasoning += parsed.reasoning;
    for (const auto& [id, name, arguments] : parsed.calls) unpublished_.toolCalls.push_back({id, name, arguments});
}

}  // namespace keel
