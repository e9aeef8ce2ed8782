module;

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <optional>

module Keel.Chat:Exchange;

import :Reply;
import :Service;

namespace keel {

/// Where a service's thread leaves one reply, and its readers take it.
class Exchange {
public:
    void add(const ReplyPart& part);
    /// `outcome` has all but the parts.
    void complete(const ReplyPart& last, Reply outcome);
    void fail(std::exception_ptr error) noexcept;
    bool isCancelled() const noexcept { return isCancelled_; }

    std::optional<ReplyPart> next(std::optional<std::chrono::milliseconds> timeout);
    Reply wait();
    void cancel() noexcept { isCancelled_ = true; }

private:
    std::mutex mutex_;
    std::condition_variable hasNews_;
    std::condition_variable hasEnded_;  ///< Apart, so that no token wakes a reader who wants only the whole.
    ReplyPart unread_;
    Reply whole_;
    bool isOver_ = false;
    std::exception_ptr error_;
    std::atomic<bool> isCancelled_ = false;
};

}  // namespace keel
