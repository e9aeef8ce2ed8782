#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>
#include <span>
#include <type_traits>

#include "Arithmetic.h"

namespace keel {

/// Fork-join parallelism for CPU kernels, used by one caller at a time. The caller works too, as thread 0.
///
/// A region ends when its tasks are done, not when every thread has reported, so a thread that the system has
/// descheduled holds nobody up. Threads spin for a moment after a region, ready for the next, and then sleep. Tasks run
/// in any order on any thread, and must not start a region of their own. If some throw, the caller gets the exception
/// of the lowest, once none is running. Those after it may not have run.
class ThreadPool {
public:
    static constexpr std::size_t workspaceBytesPerThread = std::size_t{1} << 20;

    /// Runs a thread for each workspaceBytesPerThread of this memory, which must be aligned to a cache line.
    explicit ThreadPool(std::span<std::byte> workspaces);
    ThreadPool(const ThreadPool&) = delete;
    ThreadPool& operator=(const ThreadPool&) = delete;
    ~ThreadPool();

    int size() const noexcept { return static_cast<int>(workspaces_.size() / workspaceBytesPerThread); }

    /// A thread's own memory as an uninitialised T.
    template <class T>
    T& workspace(int thread) const noexcept {
        static_assert(sizeof(T) <= workspaceBytesPerThread && std::is_trivially_default_constructible_v<T>);
        return *new (workspaces_.data() + thread * workspaceBytesPerThread) T;
    }

    /// Calls body(task, thread) for each task from 0 to `tasks`, lowest first, and returns when all are done.
    template <class Body>
    void forEach(std::int64_t tasks, const Body& body) {
        run(tasks, &body, [](const void* erased, std::int64_t task, int thread) {
            (*static_cast<const Body*>(erased))(task, thread);
        });
    }

    /// Covers 0 to `count` with calls of body(begin, end), a few for each thread, that begin at multiples of `grain`.
    template <class Body>
    void forRanges(std::int64_t count, std::int64_t grain, const Body& body) {
        if (count <= 0) return;
        const std::int64_t length = roundUp(ceilDiv(count, rangesPerThread * size()), grain);
        forEach(ceilDiv(count, length),
                [&](std::int64_t task, int) { body(task * length, std::min(count, (task + 1) * length)); });
    }

    /// Calls body(row) for each row, in parallel only where light work on rows this wide repays it.
    template <class Body>
    void forRows(std::int64_t rows, std::int64_t width, const Body& body) {
        const std::int64_t grain = ceilDiv(elementsWorthSharing, std::max<std::int64_t>(width, 1));
        forRanges(rows, grain, [&](std::int64_t begin, std::int64_t end) {
            for (std::int64_t row = begin; row < end; ++row) body(row);
        });
    }

private:
    static constexpr std::int64_t rangesPerThread = 4;
    static constexpr std::int64_t elementsWorthSharing = 8192;

    using Invoker = void (*)(const void* body, std::int64_t task, int thread);
    class Team;

    void run(std::int64_t tasks, const void* body, Invoker invoke);

    std::span<std::byte> workspaces_;
    std::unique_ptr<Team> team_;
};

}  // namespace keel
