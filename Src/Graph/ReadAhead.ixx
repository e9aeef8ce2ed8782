/// Uploads whose sources are read by several threads, well ahead of the queue.
module;

#include <atomic>
#include <cstddef>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <span>
#include <vector>

module Keel.Graph:ReadAhead;

import Keel.Compute;

namespace keel {

/// A list of uploads and of the work between them, which run() enqueues in order. Threads fill the slots of a pinned
/// ring meanwhile, or on the CPU the destinations themselves. Only the caller's thread touches the context.
class ReadAhead {
public:
    /// The ring that is worth pinning for a load of this size. A smaller one only makes the pieces smaller.
    static std::size_t ringBytesFor(const DeviceSpec& target, std::size_t loadBytes) noexcept;

    /// The ring is the context's pinned staging, so nothing else may upload until run() has returned.
    ReadAhead(IExecutionContext& context, std::size_t ringBytes);
    ReadAhead(const ReadAhead&) = delete;
    ReadAhead& operator=(const ReadAhead&) = delete;
    ~ReadAhead();

    /// `reused` says that work listed earlier may still need what is at `to`.
    void upload(std::byte* to, std::size_t bytes, bool reused, const IExecutionContext::UploadSource& source);
    /// Calls `work` once all that is listed so far has been enqueued.
    void then(std::function<void()> work);
    /// Throws the first failure in the order of the list. However it ends, no thread outlives it.
    void run(bool inParallel);

private:
    struct Piece {
        std::span<std::byte> host;  ///< Where it is read to.
        std::byte* to = nullptr;
        std::size_t awaited = 0;  ///< How many pieces must have landed before `host` is free.
        std::function<void(std::span<std::byte>)> source;
        std::vector<std::function<void()>> work;
        std::exception_ptr failure;
        std::atomic<bool> isRead{false};
    };

    void readNext() noexcept;
    void enqueueAll(bool hasReaders);

    IExecutionContext& context_;
    std::byte* ring_ = nullptr;
    std::size_t pieceBytes_;
    std::deque<Piece> pieces_;
    std::size_t totalBytes_ = 0;
    std::atomic<std::size_t> claimed_{0};
    std::atomic<std::size_t> landed_{0};
    std::atomic<bool> stopping_{false};
};

}  // namespace keel
