#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

namespace keel::server {

using Clock = std::chrono::steady_clock;

/// Owns a file descriptor, unless it is negative.
class Descriptor {
public:
    explicit Descriptor(int number) noexcept : number_(number) {}
    Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
    ~Descriptor();

    int get() const noexcept { return number_; }
    /// Whether one of poll's events, or an error, comes by the deadline.
    bool waitFor(short events, Clock::time_point deadline) const noexcept;

private:
    int number_;
};

enum class AddressKind : std::uint8_t { Name, Loopback, Other };

/// Of an IPv4 or IPv6 address in numbers. Any other text is a name, which is not looked up.
AddressKind kindOfAddress(const std::string& text);
/// The first address of a host, in numbers. Throws std::runtime_error if it has none.
std::string resolveHost(const std::string& host);

/// A TCP port that no other process can share. Clients wait in the kernel until they are accepted.
class Listener {
public:
    /// `address` is in numbers, and port 0 is any that is free. Throws std::system_error.
    Listener(const std::string& address, int port);

    int port() const noexcept { return port_; }
    const std::string& url() const noexcept { return url_; }
    const Descriptor& socket() const noexcept { return socket_; }

    /// Neither this nor the socket that it returns ever blocks.
    std::optional<Descriptor> accept() const noexcept;
    /// Refuses clients from now on, and frees the port for a successor.
    void close() const noexcept;

private:
    Descriptor socket_;
    int port_ = 0;
    std::string url_;
};

}  // namespace keel::server
