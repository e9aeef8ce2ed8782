#include "Server/Http/Connection.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <utility>

namespace keel::server {

Connection::Connection(Descriptor socket, std::chrono::seconds timeout, const std::atomic<Phase>& phase) noexcept
    : socket_(std::move(socket)), timeout_(timeout), phase_(phase) {}

bool Connection::awaitRequest() noexcept {
    // In this order, either a drain sees that the connection waits, and closes it, or the connection sees the drain.
    waitingSince_ = std::min(waitingSince_.load(), Clock::now());  // The first wait began when it was accepted.
    if (phase_ != Phase::Serving || (unread_.empty() && receive(Clock::now() + timeout_) <= 0)) return false;
    requestDeadline_ = Clock::now() + timeout_;
    waitLeftToWrite_ = timeout_;
    return true;
}

std::ptrdiff_t Connection::receive(Clock::time_point deadline) noexcept {
    while (Clock::now() < deadline && socket_.waitFor(POLLIN, deadline)) {
        const ssize_t count = recv(socket_.get(), buffer_.data(), buffer_.size(), 0);
        if (count > 0) unread_ = {buffer_.data(), static_cast<std::size_t>(count)};
        if (count >= 0 || errno != EAGAIN) return count;
    }
    hasTimedOut_ = true;
    return -1;
}

std::ptrdiff_t Connection::read(std::span<char> to) noexcept {
    if (unread_.empty()) {
        if (const std::ptrdiff_t count = receive(requestDeadline_); count <= 0) return count;
    }
    const std::size_t count = std::min(to.size(), unread_.size());
    std::copy_n(unread_.begin(), count, to.begin());
    unread_.remove_prefix(count);
    return static_cast<std::ptrdiff_t>(count);
}

bool Connection::write(std::string_view bytes) noexcept {
    while (!bytes.empty()) {
        if (const ssize_t count = send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL); count >= 0) {
            bytes.remove_prefix(count);
            continue;
        }
        if (errno != EAGAIN) return false;
        const Clock::time_point deadline = Clock::now() + waitLeftToWrite_;
        const bool hasRoom = socket_.waitFor(POLLOUT, deadline);
        waitLeftToWrite_ = deadline - Clock::now();
        if (!hasRoom || waitLeftToWrite_ <= Clock::duration::zero()) {
            close();
            return false;
        }
    }
    return true;
}

void Connection::finish() noexcept {
    // Closing a socket with unread bytes resets it, and a client that is still sending would then lose its answer.
    constexpr std::chrono::seconds longestSilence{2};
    shutdown(socket_.get(), SHUT_WR);
    waitingSince_ = Clock::now();
    const Clock::time_point deadline = Clock::now() + timeout_;
    while (phase_ == Phase::Serving && receive(std::min(deadline, Clock::now() + longestSilence)) > 0) {
    }
}

bool Connection::isClosed() const noexcept {
    return socket_.waitFor(POLLRDHUP, {});
}

void Connection::close() const noexcept {
    shutdown(socket_.get(), SHUT_RDWR);
}

}  // namespace keel::server
