#pragma once

#include <hwy/cache_control.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>

namespace keel {

/// Lets threads wait for a change in some atomics.
class Bell {
public:
    using Clock = std::chrono::steady_clock;

    explicit Bell(Clock::duration spinFor) : spinFor_(spinFor) {}

    /// Call it after each change.
    void ring() {
        if (sleepers_ == 0) return;
        const std::scoped_lock lock{mutex_};
        rung_.notify_all();
    }

    /// Calls `check(start)` now and then, which may give up by throwing.
    template <class IsReady, class Check>
    void await(const IsReady& isReady, const Check& check) {
        const Clock::time_point start = Clock::now();
        while (!isReady()) {
            if (Clock::now() - start < spinFor_) {
                hwy::Pause();
            } else if (!sleep(isReady)) {
                check(start);
            }
        }
    }

private:
    template <class IsReady>
    bool sleep(const IsReady& isReady) {
        std::unique_lock lock{mutex_};
        ++sleepers_;
        const bool isWoken = rung_.wait_for(lock, std::chrono::milliseconds{20}, isReady);
        --sleepers_;
        return isWoken;
    }

    Clock::duration spinFor_;
    std::atomic<int> sleepers_{0};
    std::mutex mutex_;
    std::condition_variable rung_;
};

}  // namespace keel
