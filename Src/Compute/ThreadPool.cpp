#include "Compute/ThreadPool.h"

#include <hwy/cache_control.h>

#include <atomic>
#include <chrono>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "Common/StartThread.h"

namespace keel {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t cacheLinePair = 128;

/// A count of events that threads can wait on: first by polling, which is quick, and then asleep, which is free.
class alignas(cacheLinePair) Signal {
public:
    std::uint32_t count() const noexcept { return count_.load(); }

    void raise() noexcept {
        ++count_;
        count_.notify_all();
    }

    /// Returns the new count. After `selfishFor`, polling gives way to any other thread that wants the core.
    std::uint32_t awaitChange(std::uint32_t seen, std::chrono::microseconds selfishFor) const noexcept {
        constexpr auto awakeFor = 500us;  // Bridges the host's work between two decode steps.
        const auto start = std::chrono::steady_clock::now();
        while (count() == seen) {
            const auto waited = std::chrono::steady_clock::now() - start;
            if (waited < selfishFor) {
                hwy::Pause();
            } else if (waited < awakeFor) {
                std::this_thread::yield();
            } else {
                count_.wait(seen);
            }
        }
        return count();
    }

private:
    std::atomic<std::uint32_t> count_{0};
};

}  // namespace

class ThreadPool::Team {
public:
    ~Team() {
        stopping_ = true;
        started_.raise();
        for (std::thread& worker : workers_) worker.join();
    }

    void addWorker(int thread) {
        startThread(workers_, [this, thread] {
            for (std::uint32_t seen = 0; !stopping_; seen = started_.awaitChange(seen, 5us)) {
                if (work(thread)) finished_.raise();
            }
        });
    }

    void run(std::int64_t tasks, const void* body, Invoker invoke) {
        const std::uint32_t finishedBefore = finished_.count();
        tasks_ = tasks;
        body_ = body;
        invoke_ = invoke;
        unfinished_.store(tasks, std::memory_order_relaxed);
        unclaimed_.store(tasks, std::memory_order_release);
        started_.raise();
        // The caller is slower to give up its core, because everything waits until it has it back.
        if (!work(0)) finished_.awaitChange(finishedBefore, 100us);
        if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
    }

private:
    /// Runs tasks until none is left to claim. Returns whether that completed the region.
    bool work(int thread) noexcept {
        // A region cannot end while a task is claimed, so a successful claim makes its description safe to read.
        std::int64_t done = 0;
        for (std::int64_t left = unclaimed_--; left > 0; left = unclaimed_--, ++done) attempt(tasks_ - left, thread);
        return done > 0 && (unfinished_ -= done) == 0;
    }

    void attempt(std::int64_t task, int thread) noexcept {
        try {
            invoke_(body_, task, thread);
        } catch (...) {
            const std::scoped_lock lock{failing_};
            if (failure_ && failedTask_ < task) return;
            failure_ = std::current_exception();
            failedTask_ = task;
        }
    }

    Signal started_;
    Signal finished_;
    std::atomic<std::int64_t> unclaimed_{0};
    std::atomic<std::int64_t> unfinished_{0};
    std::int64_t tasks_ = 0;
    const void* body_ = nullptr;
    Invoker invoke_ = nullptr;
    std::mutex failing_;
    std::exception_ptr failure_;
    std::int64_t failedTask_ = 0;
    std::atomic<bool> stopping_{false};
    std::vector<std::thread> workers_;
};

ThreadPool::ThreadPool(std::span<std::byte> workspaces) : workspaces_(workspaces), team_(std::make_unique<Team>()) {
    for (int thread = 1; thread < size(); ++thread) team_->addWorker(thread);
}

ThreadPool::~ThreadPool() = default;

void ThreadPool::run(std::int64_t tasks, const void* body, Invoker invoke) {
    if (tasks > 1 && size() > 1) return team_->run(tasks, body, invoke);
    for (std::int64_t task = 0; task < tasks; ++task) invoke(body, task, 0);
}

}  // namespace keel
