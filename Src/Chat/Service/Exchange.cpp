module;

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

module Keel.Chat;

import :Exchange;

namespace keel {
namespace {

template <class List>
void extend(List& list, const List& more) {
    list.insert(list.end(), more.begin(), more.end());
}

Exchange& live(const std::shared_ptr<Exchange>& exchange) {
    if (!exchange) throw std::logic_error("this reply stream has been moved from");
    return *exchange;
}

}  // namespace

void ReplyPart::append(const ReplyPart& later) {
    text += later.text;
    reasoning += later.reasoning;
    extend(toolCalls, later.toolCalls);
    extend(ids, later.ids);
    extend(logProbs, later.logProbs);
}

void Exchange::add(const ReplyPart& part) {
    {
        const std::scoped_lock lock{mutex_};
        unread_.append(part);
        whole_.append(part);
    }
    hasNews_.notify_all();
}

void Exchange::complete(const ReplyPart& last, Reply outcome) {
    {
        const std::scoped_lock lock{mutex_};
        unread_.append(last);
        whole_.append(last);
        std::swap<ReplyPart>(outcome, whole_);
        whole_ = std::move(outcome);
        isOver_ = true;
    }
    hasNews_.notify_all();
    hasEnded_.notify_all();
}

void Exchange::fail(std::exception_ptr error) noexcept {
    {
        const std::scoped_lock lock{mutex_};
        error_ = std::move(error);
        isOver_ = true;
    }
    hasNews_.notify_all();
    hasEnded_.notify_all();
}

std::optional<ReplyPart> Exchange::next(std::optional<std::chrono::milliseconds> timeout) {
    // A longer one would overflow the clock.
    constexpr std::chrono::milliseconds longestWait = std::chrono::years{100};
    std::unique_lock lock{mutex_};
    hasNews_.wait_for(lock, std::clamp(timeout.value_or(longestWait), {}, longestWait),
                      [this] { return isOver_ || !unread_.empty(); });
    if (!isOver_ || !unread_.empty()) return std::exchange(unread_, {});
    if (error_) std::rethrow_exception(error_);
    return std::nullopt;
}

Reply Exchange::wait() {
    std::unique_lock lock{mutex_};
    hasEnded_.wait(lock, [this] { return isOver_; });
    if (error_) std::rethrow_exception(error_);
    return whole_;
}

ReplyStream::ReplyStream(std::shared_ptr<Exchange> exchange) noexcept : exchange_(std::move(exchange)) {}

ReplyStream& ReplyStream::operator=(ReplyStream&& other) noexcept {
    if (exchange_ != other.exchange_) cancel();
    exchange_ = std::move(other.exchange_);
    return *this;
}

ReplyStream::~ReplyStream() {
    cancel();
}

std::optional<ReplyPart> ReplyStream::next() {
    return live(exchange_).next(std::nullopt);
}

std::optional<ReplyPart> ReplyStream::next(std::chrono::milliseconds timeout) {
    return live(exchange_).next(timeout);
}

Reply ReplyStream::wait() {
    return live(exchange_).wait();
}

void ReplyStream::cancel() noexcept {
    if (exchange_) exchange_->cancel();
}

}  // namespace keel
