module;

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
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
    ServiceStats stats() const;

private:
    void run() noexcept;
    /// Waits for work, and returns false once there will be no more.
    bool collect();
    void step();
    void complete(const Completion& completion);
    /// Fails every answer under way with the exception that is being handled.
    void failAll() noexcept;

    Generator generator_;
    std::size_t capacity_;
    std::map<SequenceId, std::unique_ptr<Answer>> answers_;
    std::vector<std::unique_ptr<Answer>> collected_;

    mutable std::mutex mutex_;  ///< For the rest.
    std::condition_variable hasWork_;
    std::vector<std::unique_ptr<Answer>> arrived_;
    ServiceStats stats_;
    std::exception_ptr breakdown_;
    bool isStopping_ = false;
    std::vector<std::jthread> thread_;
};

}  // namespace keel
