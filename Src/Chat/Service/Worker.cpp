module;

#include <algorithm>
#include <condition_variable>
#include <cstddef>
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
#include <stdexcept>
#include <thread>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Common/StartThread.h"

module Keel.Chat;

import Keel.Compute;
import Keel.Models;
import Keel.Ranks;
import :Answer;
import :Worker;

namespace keel {

Worker::Worker(Generator generator, std::size_t capacity) : generator_(std::move(generator)), capacity_(capacity) {
    startThread(thread_, [this] { run(); });
}

Worker::~Worker() {
    {
        const std::scoped_lock lock{mutex_};
        isStopping_ = true;
    }
    hasWork_.notify_one();
    thread_.clear();
}

void Worker::requireRoomInQueue() const {
    if (breakdown_) std::rethrow_exception(breakdown_);
    if (std::cmp_greater_equal(stats_.waiting + stats_.running + scorers_, capacity_)) {
        throw QueueFull{formatted("{} queries are under way, which is the limit", capacity_)};
    }
}

void Worker::add(std::unique_ptr<Answer> answer) {
    {
        const std::scoped_lock lock{mutex_};
        requireRoomInQueue();
        arrived_.push_back(std::move(answer));
        ++stats_.waiting;
    }
    hasWork_.notify_one();
}

ServiceStats Worker::stats() const {
    const std::scoped_lock lock{mutex_};
    ServiceStats stats = stats_;
    stats.running += scorers_;
    return stats;
}

void Worker::run() noexcept {
    for (bool goesOn = true; goesOn;) {
        try {
            goesOn = collect();
            scoreNextWindow();
            if (!answers_.empty()) step();
        } catch (...) {
            failAll(std::current_exception());
        }
    }
}

bool Worker::collect() {
    std::unique_lock lock{mutex_};
    hasWork_.wait(lock, [this] { return isStopping_ || !arrived_.empty() || !answers_.empty() || !windows_.empty(); });
    const bool isStopping = isStopping_;
    // Later queries would take the room that a window waits for.
    if (!windowAwaitsRoom_ || isStopping || std::ranges::any_of(arrived_, &Answer::wantsToEnd))
        collected_.swap(arrived_);
    lock.unlock();

    for (std::unique_ptr<Answer>& answer : collected_) {
        std::unique_ptr<Answer>& place = answers_[generator_.submit(answer->request())];
        place = std::move(answer);
    }
    collected_.clear();
    for (const auto& [sequence, answer] : answers_) {
        if (isStopping || answer->wantsToEnd()) generator_.cancel(sequence);
    }
    return !isStopping || !answers_.empty();
}

void Worker::step() {
    const Progress progress = generator_.step();
    std::span<const LogProbs> logProbs = progress.logProbs;
    std::int64_t started = 0;
    std::int64_t generated = 0;
    for (const auto [sequence, id] : progress.tokens) {
        Answer& answer = *answers_.at(sequence);
        const std::size_t asked = answer.request().logProbs ? 1 : 0;
        const std::int64_t before = answer.tokens();
        answer.take(id, logProbs.first(asked));
        logProbs = logProbs.subspan(asked);
        started += before == 0 ? 1 : 0;
        generated += answer.tokens() - before;
    }
    {
        const std::scoped_lock lock{mutex_};
        stats_.waiting -= started;
        stats_.running += started;
        stats_.generatedTokens += generated;
    }
    for (const Progress::Token& token : progress.tokens) answers_.at(token.sequence)->publish();
    for (const Completion& completion : progress.completions) complete(completion);
}

/// The counts come first, so that a reader who has its reply finds room for another query.
void Worker::complete(const Completion& completion) {
    Answer& answer = *answers_.at(completion.sequence);
    {
        const std::scoped_lock lock{mutex_};
        --(answer.tokens() > 0 ? stats_.running : stats_.waiting);
        ++stats_.completed;
        const std::int64_t cached = answer.cachedTokens(completion);
        stats_.promptTokens += completion.prefilledTokens + cached;
        stats_.cachedTokens += cached;
    }
    answer.complete(completion);
    answers_.erase(completion.sequence);
}

void Worker::failAll(const std::exception_ptr& error) noexcept {
    bool isBroken = false;
    try {
        for (const auto& [sequence, answer] : answers_) generator_.cancel(sequence);
        while (!generator_.isIdle()) generator_.step();
        std::rethrow_exception(error);
    } catch (const FatalDeviceError&) {
        isBroken = true;
    } catch (const RankFailed&) {
        isBroken = true;
    } catch (const std::bad_alloc&) {
        isBroken = true;
    } catch (...) {
        isBroken = !generator_.isIdle();
    }
    std::vector<std::unique_ptr<Answer>> refused;
    {
        const std::scoped_lock lock{mutex_};
        if (isBroken) {
            breakdown_ = error;
            refused.swap(arrived_);
        }
        stats_.isBroken = isBroken;
        stats_.waiting = std::ssize(arrived_);
        stats_.running = 0;
    }
    const auto fail = [&](const std::unique_ptr<Answer>& answer) {
        if (answer) answer->fail(error);
    };
    for (const auto& [sequence, answer] : answers_) fail(answer);
    for (const auto& answer : collected_) fail(answer);
    for (const auto& answer : refused) fail(answer);
    answers_.clear();
    collected_.clear();
}

}  // namespace keel
