#include "Server/Http/Socket.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <memory>
#include <stdexcept>
#include <system_error>

#include "Common/Format.h"

namespace keel::server {
namespace {

using Addresses = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

Addresses lookUp(const std::string& host, int port) {
    const addrinfo hints{.ai_socktype = SOCK_STREAM};
    addrinfo* found = nullptr;
    if (const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found))
        throw std::runtime_error(formatted("cannot find the address of '{}': {}", host, gai_strerror(error)));
    return {found, freeaddrinfo};
}

void turnOn(const Descriptor& socket, int level, int option) noexcept {
    const int on = 1;
    setsockopt(socket.get(), level, option, &on, sizeof on);
}

Descriptor listenOn(const std::string& address, int port) {
    const Addresses found = lookUp(address, port);
    Descriptor made{socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)};
    if (made.get() >= 0) {
        turnOn(made, SOL_SOCKET, SO_REUSEADDR);  // So that a restart need not wait for old connections to expire.
        if (bind(made.get(), found->ai_addr, found->ai_addrlen) == 0 && listen(made.get(), SOMAXCONN) == 0) return made;
    }
    const int error = errno;
    throw std::system_error(error, std::generic_category(), formatted("cannot listen on port {} of {}", port, address));
}

}  // namespace

Descriptor::~Descriptor() {
    if (number_ >= 0) ::close(number_);
}

bool Descriptor::waitFor(short events, Clock::time_point deadline) const noexcept {
    for (pollfd wanted{number_, events};;) {
        const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
        const int ready = poll(&wanted, 1, static_cast<int>(std::max<std::int64_t>(left.count(), 0)));
        if (ready >= 0 || errno != EINTR) return ready > 0;
    }
}

AddressKind kindOfAddress(const std::string& text) {
    if (in_addr address{}; inet_pton(AF_INET, text.c_str(), &address) == 1)
        return ntohl(address.s_addr) >> 24 == IN_LOOPBACKNET ? AddressKind::Loopback : AddressKind::Other;
    if (in6_addr address{}; inet_pton(AF_INET6, text.c_str(), &address) == 1)
        return IN6_IS_ADDR_LOOPBACK(&address) ? AddressKind::Loopback : AddressKind::Other;
    return AddressKind::Name;
}

std::string resolveHost(const std::string& host) {
    const Addresses found = lookUp(host, 0);
    std::array<char, NI_MAXHOST> text{};
    if (const int error =
            getnameinfo(found->ai_addr, found->ai_addrlen, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST))
        throw std::runtime_error(formatted("cannot spell the address of '{}': {}", host, gai_strerror(error)));
    return text.data();
}

Listener::Listener(const std::string& address, int port) : socket_(listenOn(address, port)) {
    sockaddr_in6 bound{};  // IPv4 has its port in the same place.
    socklen_t size = sizeof bound;
    if (getsockname(socket_.get(), reinterpret_cast<sockaddr*>(&bound), &size) != 0)
        throw std::system_error(errno, std::generic_category(), "cannot learn which port was bound");
    port_ = ntohs(bound.sin6_port);
    url_ = formatted("http://{}:{}", bound.sin6_family == AF_INET6 ? '[' + address + ']' : address, port_);
}

std::optional<Descriptor> Listener::accept() const noexcept {
    Descriptor client{accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK)};
    if (client.get() < 0) return std::nullopt;
    turnOn(client, IPPROTO_TCP, TCP_NODELAY);
    return client;
}

void Listener::close() const noexcept {
    shutdown(socket_.get(), SHUT_RDWR);
}

}  // namespace keel::server
