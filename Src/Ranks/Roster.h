#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace keel {

/// What this process knows of a group's ranks: how far each has come, and whether one has failed. Thread-safe.
///
/// Every rank takes the same steps, which are its collectives and exchanges. So the one that has begun the fewest is
/// the one that the others are waiting for.
class Roster {
public:
    using Clock = std::chrono::steady_clock;

    struct Failure {
        int rank = -1;
        std::string message;
        bool hasAborted = false;  ///< As for RankFailed.
    };

    Roster(int count, std::chrono::milliseconds timeout) : entries_(count), timeout_(timeout) {}

    int count() const noexcept { return static_cast<int>(entries_.size()); }
    Clock::duration timeout() const noexcept { return timeout_; }
    /// How often ranks in different processes give a sign of life.
    Clock::duration beat() const noexcept { return std::min<Clock::duration>(timeout_ / 8, std::chrono::seconds{1}); }
    /// For messages.
    void setMachine(int rank, std::string_view name);

    /// Returns the number of the last of these steps. The first of all is 1.
    std::uint64_t begin(int rank, std::uint64_t steps = 1) noexcept { return entries_[rank].begun += steps; }
    std::uint64_t begun(int rank) const noexcept { return entries_[rank].begun; }
    /// News of a rank in another process.
    void hear(int rank, std::uint64_t begun) noexcept;
    /// It has destroyed its context, which is a failure only if another then waits for it.
    void leave(int rank) noexcept { entries_[rank].hasLeft = true; }
    bool hasLeft(int rank) const noexcept { return entries_[rank].hasLeft; }

    // Only the first failure counts: the rest follow from it.

    void fail(Failure failure) noexcept;
    /// "rank 2 failed: REASON".
    void fail(int rank, std::string_view reason, bool hasAborted = true) noexcept;
    /// For trouble that `witness` met and cannot trace. Blames a rank that has gone quiet, or the only other one.
    void failBetweenRanks(int witness, std::string_view trouble) noexcept;
    /// The same with a suspect, or -1.
    void failToReach(int suspect, int witness, std::string_view trouble) noexcept;
    bool hasFailed() const noexcept { return hasFailed_; }
    std::optional<Failure> failure() const;
    /// Throws RankFailed.
    void requireWhole() const;
    /// Throws RankFailed if the first rank has left, for one that has taken all of its announcements.
    void requireFirstToStay() const;

    /// Call it now and then while waiting for a step. It fails the group if a rank has left without it, or time is up.
    void checkWait(int waiter, std::uint64_t step, Clock::time_point since) noexcept;
    /// Fails the group if nothing has been heard of this rank for the timeout.
    void checkSilence(int rank) noexcept;

    /// How many announcements the first rank has made.
    std::atomic<std::uint64_t> announced{0};

private:
    struct alignas(128) Entry {
        std::atomic<std::uint64_t> begun{0};
        std::atomic<bool> hasLeft{false};
        std::atomic<Clock::time_point> heard{Clock::time_point::max()};
        std::string machine;
    };

    bool isSilentFor(int rank, Clock::duration time) const noexcept;
    std::string nameOf(int rank) const;
    /// Records "rank 2 " and then what `describe` returns, or no more than the rank if there is no memory for that.
    template <class Describe>
    void blame(int rank, const Describe& describe, bool hasAborted = false) noexcept;

    std::vector<Entry> entries_;
    Clock::duration timeout_;
    std::atomic<bool> hasFailed_{false};
    mutable std::mutex mutex_;
    Failure failure_;
};

}  // namespace keel
