#pragma once

#include <array>
#include <cstddef>

#include "Devices/Cuda/Runtime.h"

namespace keel {

/// A stream for collectives that run beside a context's other work. Events tie it to the main stream, so it joins a
/// capture of that. The device must be current.
class SideStream {
public:
    explicit SideStream(int device);

    /// Makes the side stream follow all that is now on `main`, and returns it.
    cudaStream_t fork(cudaStream_t main);
    /// Marks the end of the work since the fork, which writes `result`.
    void mark(const void* result);
    /// Makes `main` wait for the work that writes `result`, and for no more unless many have started since.
    void join(cudaStream_t main, const void* result);
    /// Makes `main` wait for all that has yet to be joined.
    void drain(cudaStream_t main);
    /// Forgets what a graph that failed halfway has left unjoined.
    void reset() noexcept { unjoined_ = 0; }

private:
    using Event = Owned<cudaEvent_t, cudaEventDestroy>;

    struct Mark {
        const void* result = nullptr;
        Event passed;
    };

    const Mark& markBeforeLatest(std::size_t age) const { return marks_[(made_ - 1 - age) % marks_.size()]; }

    OwnedStream stream_;
    Event forked_;
    std::array<Mark, 16> marks_;
    std::size_t made_ = 0;
    std::size_t unjoined_ = 0;
};

}  // namespace keel
