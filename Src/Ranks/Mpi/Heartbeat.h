#pragma once

#include <atomic>
#include <vector>

#include "Ranks/Mpi/Comm.h"
#include "Ranks/Roster.h"

namespace keel::mpi {

/// Keeps the rosters of ranks in different processes alike, and notices a rank that falls silent.
///
/// A rank that leaves says so in its last notice to each of the others, who answer with their last to it. So no message
/// is left in flight, and leaving does not wait for the others to leave.
class Heartbeat {
public:
    static constexpr int tag = 1;

    Heartbeat(const Comm& comm, Roster& roster);

    /// Reads the notices that have come, and sends those that are due. Call it several times in a beat.
    void catchUp() noexcept;
    /// Makes the next notices the last.
    void beginToLeave() noexcept { isLeaving_ = true; }
    bool hasLeft() const noexcept;
    /// Gives up on those that have not answered.
    void end() noexcept { peers_.clear(); }

    /// The rank that a notice is being sent to just now, or -1. Any thread may ask.
    int addressee() const noexcept { return addressee_; }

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

    const Comm& comm_;
    Roster& roster_;
    std::vector<Peer> peers_;
    bool isLeaving_ = false;
    std::atomic<int> addressee_{-1};
};

}  // namespace keel::mpi
