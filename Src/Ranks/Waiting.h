/// Waiting for libraries that would otherwise wait for ever.
#pragma once

#include <algorithm>
#include <chrono>
#include <future>
#include <thread>
#include <utility>
#include <vector>

#include "Common/StartThread.h"

namespace keel {

/// Asks `isDone` until it says so, and calls `check(start)` between tries, which may give up by throwing. It sleeps
/// for ever longer, but no more than a small share of the time that it has waited.
template <class IsDone, class Check>
void pollUntil(const IsDone& isDone, const Check& check) {
    using Clock = std::chrono::steady_clock;
    constexpr std::chrono::microseconds awakeFor{500};
    constexpr std::chrono::milliseconds longestSleep{1};

    const Clock::time_point start = Clock::now();
    while (!isDone()) {
        if (const Clock::duration waited = Clock::now() - start; waited > awakeFor) {
            check(start);
            std::this_thread::sleep_for(std::min<Clock::duration>(waited / 32, longestSleep));
        }
    }
}

/// Runs a call that cannot be interrupted on a thread of its own, so that the caller can stop waiting for it. The call
/// must own all that it uses.
template <class Call>
auto runDetached(Call call) {
    std::packaged_task<decltype(call())()> task{std::move(call)};
    auto result = task.get_future();
    std::vector<std::thread> threads;
    startThread(threads, std::move(task));
    threads.front().detach();
    return result;
}

}  // namespace keel
