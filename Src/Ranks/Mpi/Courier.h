#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "Ranks/Bell.h"
#include "Ranks/Mpi/Comm.h"
#include "Ranks/Mpi/Heartbeat.h"
#include "Ranks/Roster.h"

namespace keel::mpi {

/// The thread that makes all of a rank's calls to MPI, and all that it uses.
///
/// Even a non-blocking call may never return once a rank has died: MPICH retries a send for ever, and holds its lock
/// meanwhile. So the rank only waits for this thread, and can leave it behind. Its waits throw RankFailed.
class Courier {
public:
    enum class Errand : std::uint8_t { AllGather, AllToAll, Broadcast, Receive };

    /// The thread shares the result until it has left.
    static std::shared_ptr<Courier> start(const Comm& comm, std::shared_ptr<Roster> roster, Bytes staging);
    Courier(const Comm& comm, std::shared_ptr<Roster> roster, Bytes staging);

    /// Runs one of Comm's collectives on the staging, and waits.
    void runCollective(Errand errand, std::size_t bytes, int root = 0);
    /// It does not wait.
    void announce(Bytes message);
    Bytes awaitAnnouncement();
    /// Waits until the roster has recent news, which it lacks if this process has been stopped for a while.
    void awaitNews() const;
    /// Delivers the announcements and takes leave of the other ranks, as far as they answer.
    void leave() noexcept;

private:
    using Clock = Roster::Clock;

    struct Order {
        Errand errand = Errand::Receive;
        std::size_t bytes = 0;
        int root = 0;
    };

    struct Delivery {
        int to = 0;
        Request request;
    };

    // On the rank's thread.

    void await(const Order& order, std::uint64_t step);
    void checkNotStuck() const noexcept;

    // On the courier's.

    void serve();
    void serveOnce();
    void carryOut(const Order& order);
    Bytes receive();
    void complete(Request request);
    /// Listens, and throws if there is no point in waiting on.
    void checkErrand();
    /// Returns whether all announcements have been delivered.
    bool deliver();
    void listen() noexcept;
    void takeLeave();

    Comm comm_;
    std::shared_ptr<Roster> roster_;
    Bytes staging_;
    Heartbeat heartbeat_;
    std::deque<Delivery> deliveries_;
    std::uint64_t announcementsTaken_ = 0;

    Bell bell_{Clock::duration::zero()};  ///< The two threads may have one core between them.
    Order order_;
    Bytes received_;
    std::atomic<bool> hasOrder_{false};  ///< While it is set, the two members above are the courier's.
    std::mutex outboxMutex_;
    std::vector<Bytes> outbox_;
    std::atomic<bool> hasOutgoing_{false};
    std::atomic<Clock::time_point> listened_{Clock::now()};
    std::atomic<bool> isLeaving_{false};
    std::atomic<bool> hasLeft_{false};
};

}  // namespace keel::mpi
