/// The life of MPI in this process, which is the application's to manage if it has begun it.
#pragma once

#include <chrono>
#include <functional>
#include <memory>

#include "Ranks/Mpi/Library.h"

namespace keel::mpi {

/// Initializes MPI unless the application has, and then finalizes it at exit. Returns MPI_COMM_WORLD.
Handle startWorld(std::chrono::milliseconds timeout);
/// The application's communicator at this address. Throws std::invalid_argument if its MPI is of no use.
Handle borrow(const void* mpiComm);

/// Keeps memory that MPI may yet touch until the process ends. An exit then no longer waits long for other ranks.
void abandon(std::shared_ptr<const void> memory) noexcept;
bool hasAbandoned() noexcept;

/// Calls a function once, while MPI still works: when this is destroyed, or when anyone finalizes MPI.
class LastWords {
public:
    explicit LastWords(std::function<void()> speak);
    LastWords(const LastWords&) = delete;
    LastWords& operator=(const LastWords&) = delete;
    ~LastWords();

private:
    std::function<void()> speak_;
};

}  // namespace keel::mpi
