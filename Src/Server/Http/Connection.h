#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "Server/Http/Socket.h"

namespace keel::server {

enum class Phase : std::uint8_t { Serving, Draining, Cancelling };

/// A client's socket. The timeout bounds each of these as a whole, however the client paces its bytes: the wait for a
/// request, its arrival, and the waits for the client to take the answer.
class Connection {
public:
    Connection(Descriptor socket, std::chrono::seconds timeout, const std::atomic<Phase>& phase) noexcept;

    /// Whether another request has started to arrive, and should be served.
    bool awaitRequest() noexcept;
    /// Returns how many bytes it has read: zero at the end of the stream, and -1 after an error or the timeout.
    std::ptrdiff_t read(std::span<char> to) noexcept;
    /// Says that all of the request that will be read has been.
    void startAnswer() noexcept { waitingSince_ = Clock::time_point::max(); }
    bool write(std::string_view bytes) noexcept;
    /// Says that nothing more will be sent, and gives the client time to read what has been.
    void finish() noexcept;

    bool hasUnread() const noexcept { return !unread_.empty(); }
    bool hasTimedOut() const noexcept { return hasTimedOut_; }
    bool isClosed() const noexcept;
    Phase phase() const noexcept { return phase_; }
    int socket() const noexcept { return socket_.get(); }
    std::chrono::seconds timeout() const noexcept { return timeout_; }

    // Any thread may call these.

    /// Since when it has been without a whole request to answer. While it has one, the end of time.
    Clock::time_point waitingSince() const noexcept { return waitingSince_; }
    /// Ends every wait, now and later. What has been written is still delivered.
    void close() const noexcept;

private:
    /// Replaces what is unread, and returns as read() does.
    std::ptrdiff_t receive(Clock::time_point deadline) noexcept;

    Descriptor socket_;
    std::chrono::seconds timeout_;
    const std::atomic<Phase>& phase_;
    std::atomic<Clock::time_point> waitingSince_ = Clock::now();
    Clock::time_point requestDeadline_;
    Clock::duration waitLeftToWrite_{};
    bool hasTimedOut_ = false;
    std::array<char, 16384> buffer_;
    std::string_view unread_;
};

}  // namespace keel::server
