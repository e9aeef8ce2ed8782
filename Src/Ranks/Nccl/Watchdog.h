#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "Devices/Cuda/Runtime.h"
#include "Ranks/Nccl/NcclComm.h"
#include "Ranks/Roster.h"

namespace keel {

/// NCCL's kernels spin until their peers come, and then so does every wait for the GPU. This thread fails the group if
/// they make no progress, and aborts them once it has failed for any reason.
///
/// The GPU writes its progress to host memory, so the thread needs no CUDA call, which a stuck one could block.
class Watchdog {
public:
    Watchdog(int device, NcclComm& comm, Roster& roster, int rank);
    Watchdog(const Watchdog&) = delete;
    Watchdog& operator=(const Watchdog&) = delete;
    ~Watchdog() { stop(); }

    /// Returns once it has aborted the communicator, if the group has failed.
    void stop() noexcept;

    /// Enqueues a collective, unless the group has failed. The call itself may wait, while NCCL makes a connection.
    void call(const Transfer& transfer, cudaStream_t stream);

    /// Call it before enqueuing work that holds this many collectives, and `markEnd` after it.
    void expect(std::uint64_t collectives) noexcept { due_ = roster_.begin(rank_, collectives); }
    void markEnd(cudaStream_t stream);

    /// While it is set, no wait is too long.
    std::atomic<bool> isPatient{false};

private:
    void watch();
    /// Returns false if it is time to stop.
    bool sleep(Roster::Clock::duration time) const;

    NcclComm& comm_;
    Roster& roster_;
    int rank_;
    std::atomic<std::uint64_t> due_{0};
    Owned<std::uint32_t*, cudaFreeHost> reached_;  ///< The low bits of the latest step that has ended.
    std::timed_mutex calling_;
    std::atomic<std::uint64_t> callEdges_{0};  ///< Odd during a call.
    std::atomic<bool> isStopping_{false};
    std::vector<std::jthread> thread_;
};

}  // namespace keel
