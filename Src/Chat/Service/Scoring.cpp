// The part of a worker that scores texts.
module;

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <new>
#include <optional>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include "Models/Scoring.h"

module Keel.Chat;

import Keel.Compute;
import Keel.Models;
import Keel.Ranks;
import :Answer;
import :Worker;

namespace keel {

struct Worker::Window {
    std::vector<std::int32_t> ids;
    std::vector<float> logProbs;
    std::exception_ptr error;
    bool isDone = false;  ///< Under the worker's lock. Once it is set, the rest is the caller's.
};

/// A call's place in the queue, which it keeps from one window to the next.
class Worker::Scorer {
public:
    explicit Scorer(Worker& worker) : worker_(worker) {
        const std::scoped_lock lock{worker_.mutex_};
        worker_.requireRoomInQueue();
        ++worker_.scorers_;
    }
    Scorer(const Scorer&) = delete;
    Scorer& operator=(const Scorer&) = delete;
    ~Scorer() {
        const std::scoped_lock lock{worker_.mutex_};
        std::erase(worker_.windows_, window_);
        --worker_.scorers_;
    }

    std::vector<float> score(std::span<const std::int32_t> ids, const std::function<void()>& onWait) {
        window_ = std::make_shared<Window>();
        window_->ids.assign(ids.begin(), ids.end());
        {
            const std::scoped_lock lock{worker_.mutex_};
            worker_.windows_.push_back(window_);
        }
        worker_.hasWork_.notify_one();
        for (bool isDone = false; !isDone;) {
            if (onWait) onWait();
            std::unique_lock lock{worker_.mutex_};
            isDone = worker_.hasScored_.wait_for(lock, patience, [this] { return window_->isDone; });
        }
        if (window_->error) std::rethrow_exception(window_->error);
        return std::move(window_->logProbs);
    }

private:
    static constexpr std::chrono::milliseconds patience{50};

    Worker& worker_;
    std::shared_ptr<Window> window_;
};

std::vector<float> Worker::score(std::span<const std::int32_t> ids, std::optional<std::int64_t> stride,
                                 const std::function<void()>& onWait) {
    requireInVocabulary("the text", ids, generator_.config().vocabulary);
    Scorer scorer{*this};
    return scoreInWindows(ids, generator_.contextTokens(), stride,
                          [&](std::span<const std::int32_t> window) { return scorer.score(window, onWait); });
}

/// The generator would wait for room by itself, but meanwhile no answer could be streamed, stopped or cancelled.
bool Worker::hasRoomFor(const Window& window) const {
    constexpr std::int64_t slack = 128;  // For the rest of a page, and the passes that are under way.
    std::int64_t tokens = std::ssize(window.ids);
    if (answers_.empty() || tokens > generator_.cacheTokens()) return true;  // Waiting would change nothing.
    for (const auto& [sequence, answer] : answers_)
        tokens += std::ssize(answer->request().prompt) + answer->tokens() + slack;
    return std::ssize(answers_) < generator_.sequences() && tokens <= generator_.cacheTokens();
}

void Worker::scoreNextWindow() {
    std::unique_lock lock{mutex_};
    windowAwaitsRoom_ = !windows_.empty() && !hasRoomFor(*windows_.front());
    if (windows_.empty() || windowAwaitsRoom_) return;
    const std::shared_ptr<Window> window = std::move(windows_.front());
    windows_.pop_front();
    lock.unlock();

    bool harmsOthers = false;
    try {
        window->logProbs = generator_.score(window->ids);
    } catch (const std::exception& error) {
        window->error = std::current_exception();
        harmsOthers = dynamic_cast<const FatalDeviceError*>(&error) != nullptr ||
                      dynamic_cast<const RankFailed*>(&error) != nullptr ||
                      dynamic_cast<const std::bad_alloc*>(&error) != nullptr;
    }
    if (harmsOthers) failAll(window->error);

    lock.lock();
    if (!window->error) stats_.promptTokens += std::ssize(window->ids);
    window->isDone = true;
    hasScored_.notify_all();
}

}  // namespace keel
