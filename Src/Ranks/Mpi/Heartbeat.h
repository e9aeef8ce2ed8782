#pragma once

#include <atomic>
#include <mutex>
#include <thread>
#include <vector>

#include "Ranks/Mpi/Comm.h"
#include "Ranks/Roster.h"

namespace keel::mpi {

/// A thread that keeps the rosters of ranks in different processes alike, and notices a rank that falls silent.
///
/// A rank that leaves says so in its last notice to each of the others, who answer with their last to it. So no message
/// is left in flight, and leaving does not wait for the others to leave.
class Heartbeat {
public:
    static constexpr int tag = 1;

    Heartbeat(const Comm& comm, Roster& roster);

    /// Takes leave of the other ranks, or of those that answer. It makes no call to MPI after that.
    void leave() noexcept;
    /// Reads the notices that have come, and sends those that are due, without waiting for the thread to.
    void catchUp() noexcept;

private:
    struct Peer {
        int rank = 0;
        Bytes incoming;
        Bytes outgoing;
        Request receiving;
        Request sending;
        Roster::Clock::time_point nextBeat;
        bool knowsOfFailure = false;
        bool hasHadLast = false;
        bool isSettled = false;  ///< Nothing more will pass either way.
    };

    void listenTo(Peer& peer);
    void speakTo(Peer& peer);
    bool allAreSettled();

    const Comm& comm_;
    Roster& roster_;
    std::mutex mutex_;
    std::vector<Peer> peers_;
    std::atomic<bool> isLeaving_{false};
    std::vector<std::jthread> thread_;
};

}  // namespace keel::mpi
