#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "Ranks/Mpi/Library.h"

namespace keel::mpi {

/// MPI cannot take back a request, so none may use memory that its caller will free when a rank fails.
using Bytes = std::shared_ptr<std::vector<std::byte>>;

inline Bytes makeBytes(std::size_t size) {
    return std::make_shared<std::vector<std::byte>>(size);
}

/// A call in progress, and the memory that it uses. The default one is done.
class Request {
public:
    Request() = default;
    Request(Request&&) noexcept = default;
    Request& operator=(Request&& other) noexcept;
    /// Abandons the memory, unless it is done.
    ~Request();

    bool isDone();

private:
    friend class Comm;
    explicit Request(std::shared_ptr<const void> memory) : memory_(std::move(memory)) {}

    Handle handle_ = 0;
    std::shared_ptr<const void> memory_;
};

/// Keel's duplicate of a communicator. No member waits, and MPI's errors are std::runtime_error.
class Comm {
public:
    /// All ranks of the original call this.
    Comm(Handle original, std::chrono::milliseconds timeout);

    /// It cannot wait for the destructor, since MPI may be finalized first.
    void close() noexcept;

    int rank() const noexcept { return rank_; }
    int size() const noexcept { return size_; }

    Request send(const Bytes& message, int to, int tag) const;
    Request receive(const Bytes& message, int from, int tag) const;
    /// The size of the next such message, if it has come.
    std::optional<std::size_t> probe(int from, int tag) const;

    // Collectives send from the first half of `staging`, and receive into the second.

    Request allGather(const Bytes& staging, std::size_t bytesOfEach) const;
    Request allToAll(const Bytes& staging, std::size_t bytesOfEach) const;
    /// It uses the first half alone.
    Request broadcast(const Bytes& staging, std::size_t bytes, int root) const;

private:
    Handle handle_ = 0;
    int rank_ = 0;
    int size_ = 0;
};

}  // namespace keel::mpi
