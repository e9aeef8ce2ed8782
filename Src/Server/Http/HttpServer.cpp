#include "Server/Http/HttpServer.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <exception>
#include <optional>
#include <system_error>
#include <thread>
#include <utility>

#include "Server/Http/Protocol.h"

namespace keel::server {
namespace {

using namespace std::chrono_literals;

constexpr auto moment = 50ms;

std::size_t reserveSockets() {
    constexpr rlim_t wanted = 4096;
    constexpr rlim_t forOthers = 128;  // CUDA opens dozens of files.
    rlimit files{};
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = std::clamp(wanted + forOthers, files.rlim_cur, files.rlim_max);
    setrlimit(RLIMIT_NOFILE, &files);
    return std::min(wanted, files.rlim_cur - std::min(forOthers, files.rlim_cur / 2));
}

}  // namespace

struct HttpServer::Client {
    Client(Descriptor socket, HttpServer& server)
        : connection(std::move(socket), server.clientTimeout_, server.phase_),
          thread([this, &server] { serve(server); }) {}
    ~Client() { connection.close(); }

    void serve(const HttpServer& server) noexcept {
        try {
            speakHttp(connection, server.responder_);
        } catch (const std::exception&) {
            // With no memory even for an error's text, all that can be done is to hang up.
        }
        connection.finish();
        hasEnded = true;
        server.wake();
    }

    Connection connection;
    std::atomic<bool> hasEnded = false;
    std::jthread thread;
};

HttpServer::HttpServer(const Listener& listener, Responder& responder, std::chrono::seconds clientTimeout)
    : listener_(listener),
      responder_(responder),
      clientTimeout_(clientTimeout),
      mostClients_(reserveSockets()),
      wakeUps_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (wakeUps_.get() < 0) throw std::system_error(errno, std::generic_category(), "cannot start the server");
}

HttpServer::~HttpServer() = default;

void HttpServer::run() {
    while (phase_ == Phase::Serving) {
        std::array events{pollfd{listener_.socket().get(), POLLIN}, pollfd{wakeUps_.get(), POLLIN}};
        if (poll(events.data(), events.size(), -1) <= 0) continue;
        if (events[1].revents != 0) {
            reap(0ms);
        } else if (clients_.size() < mostClients_) {
            accept();
        } else {
            makeRoom();
        }
    }
    drain();
}

void HttpServer::accept() try {
    if (std::optional<Descriptor> socket = listener_.accept()) {
        clients_.emplace_back(std::move(*socket), *this);
    } else {
        makeRoom();
    }
} catch (const std::exception&) {
    makeRoom();  // The system has run out of threads or memory before this server's own limit.
}

void HttpServer::makeRoom() {
    constexpr auto timeToSendRequest = 1s;
    const auto waitingSince = [](const Client& client) { return client.connection.waitingSince(); };
    const auto oldest = std::ranges::min_element(clients_, {}, waitingSince);
    if (oldest != clients_.end() && waitingSince(*oldest) < Clock::now() - timeToSendRequest)
        oldest->connection.close();
    reap(moment);
}

void HttpServer::drain() {
    listener_.close();
    for (const Client& client : clients_) {
        if (client.connection.waitingSince() != Clock::time_point::max()) client.connection.close();
    }
    while (!clients_.empty() && phase_ == Phase::Draining) reap(1s);

    // Cancelled requests have a little time to tell their clients.
    for (const auto deadline = Clock::now() + 1s; !clients_.empty() && Clock::now() < deadline;) reap(moment);
    clients_.clear();
}

void HttpServer::stop() noexcept {
    if (Phase serving = Phase::Serving; !phase_.compare_exchange_strong(serving, Phase::Draining))
        phase_ = Phase::Cancelling;
    wake();
}

void HttpServer::wake() const noexcept {
    eventfd_write(wakeUps_.get(), 1);
}

void HttpServer::reap(std::chrono::milliseconds patience) {
    eventfd_t count = 0;
    if (wakeUps_.waitFor(POLLIN, Clock::now() + patience)) eventfd_read(wakeUps_.get(), &count);
    clients_.remove_if([](const Client& client) { return client.hasEnded.load(); });
}

}  // namespace keel::server
