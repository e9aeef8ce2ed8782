#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <list>

#include "Server/Http/Call.h"
#include "Server/Http/Connection.h"
#include "Server/Http/Socket.h"

namespace keel::server {

/// Gives each client a thread. When they are too many, the one that has gone longest without a request makes way.
class HttpServer {
public:
    /// It raises the process's limit on open files, as far as it needs and may.
    HttpServer(const Listener& listener, Responder& responder, std::chrono::seconds clientTimeout);
    ~HttpServer();

    /// Returns after stop(), once the requests that had arrived are answered.
    void run();
    /// The first call drains the server, and the second cancels what is left. A signal handler may call it.
    void stop() noexcept;

private:
    struct Client;

    void accept();
    void makeRoom();
    void drain();
    void wake() const noexcept;
    /// Waits a moment for stop() or for a client to end, and lets go of those that have.
    void reap(std::chrono::milliseconds patience);

    const Listener& listener_;
    Responder& responder_;
    std::chrono::seconds clientTimeout_;
    std::size_t mostClients_;
    std::atomic<Phase> phase_ = Phase::Serving;
    Descriptor wakeUps_;
    std::list<Client> clients_;
};

}  // namespace keel::server
