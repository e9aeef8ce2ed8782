module;

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <thread>
#include <vector>

module Keel.Chat:Worker;

import Keel.Models;
import :Answer;
import :Service;

namespace keel {

/// The thread that steps a generator, for answers that other threads hand it.
class Worker {
public:
    /// `capacity` is how many answers may be under way, running or waiting.
    Worker(Generator generator, std::size_t capacity);
    Worker(const Worker&) = delete;
    Worker& operator=(const Worker&) = delete;
    /// Cancels what has not ended.
    ~Worker();

    /// Only for the members that any thread may call.
    const Generator& generator() const noexcept { return generator_; }
    /// Throws QueueFull, or whatever has broken the generator.
    void add(std::unique_ptr<Answer> answer);
    /// As Service::score. It runs on the caller's thread, and hands this one a window at a time.
    std::vector<float> score(std::span<const std::int32_t> ids, std::optional<std::int64_t> stride,
                             const std::function<void()>& onWait);
    ServiceStats stats() const;

private:
    struct Window;
    class Scorer;

    /// The caller has the lock.
    void requireRoomInQueue() const;
    void run() noexcept;
    /// Waits for work, and returns false once there will be no more.
    bool collect();
    bool hasRoomFor(const Window& window) const;
    void scoreNextWindow();
    void step();
    void complete(const Completion& completion);
    /// Fails every answer under way.
    void failAll(const std::exception_ptr& error) noexcept;

    Generator generator_;
    std::size_t capacity_;
    std::map<SequenceId, std::unique_ptr<Answer>> answers_;
    std::vector<std::unique_ptr<Answer>> collected_;
    bool windowAwaitsRoom_ = false;

    mutable std::mutex mutex_;  ///< For the rest.
    std::condition_variable hasWork_;
    std::condition_variable hasScored_;
    std::vector<std::unique_ptr<Answer>> arrived_;
    std::deque<std::shared_ptr<Window>> windows_;
    std::int64_t scorers_ = 0;
    ServiceStats stats_;
    std::exception_ptr breakdown_;
    bool isStopping_ = false;
    std::vector<std::jthread> thread_;
};

}  // namespace keel
