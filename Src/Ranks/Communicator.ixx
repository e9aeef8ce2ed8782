module;

#include <atomic>
#include <cstddef>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

export module Keel.Ranks:Communicator;

import Keel.Compute;

export namespace keel {

/// Another rank has failed, died or stalled. The group is then of no more use: destroy its contexts.
class RankFailed : public std::runtime_error {
public:
    RankFailed(int rank, const std::string& message, bool hasAborted = false)
        : std::runtime_error{message}, rank_(rank), hasAborted_(hasAborted) {}

    /// The one to blame, or -1 if that is not known.
    int rank() const noexcept { return rank_; }
    /// Whether it ended the group itself, and so knows why, as against having died or stalled.
    bool hasAborted() const noexcept { return hasAborted_; }

private:
    int rank_;
    bool hasAborted_;
};

/// One rank's link to the others. Every rank makes the same calls in the same order. None hangs: if a rank fails or
/// is late by more than the group's timeout, the others throw RankFailed.
///
/// These members pass host data, and wait. Device data goes through a graph's collectives. All but `abort` are for the
/// thread that is using the context.
class Communicator : public detail::Membership {
public:
    using Message = std::vector<std::byte>;

    virtual Rank rank() const noexcept = 0;

    /// Returns every rank's message, in the order of the ranks. Their sizes may differ.
    virtual std::vector<Message> exchange(std::span<const std::byte> message) = 0;
    /// Throws std::invalid_argument on every rank unless all have the same text, naming `what`, a rank that differs,
    /// and its first line that does.
    void agree(std::string_view what, std::string_view text);

    /// The first rank sends each of the others a message, and need not wait for them.
    virtual void announce(std::span<const std::byte> message) = 0;
    /// The others take those in order. They wait as long as the first rank lives, since it may have nothing to do.
    virtual Message awaitAnnouncement() = 0;

    /// Ends the group, so that no rank waits for this one. The others' RankFailed gives the reason.
    virtual void abort(std::string_view reason) noexcept = 0;

    /// The other ranks' contexts, if this is the first and made them in this process. Inside forEachRank there are
    /// none, as under mpirun, since each is then at work for itself.
    virtual std::span<const std::unique_ptr<IExecutionContext>> ownedRanks() const noexcept = 0;

    /// Set on the first rank while the others do nothing but take its announcements, as for a generator.
    std::atomic<bool> isLed = false;
};

/// Throws std::invalid_argument if the context has joined no group.
Communicator& communicatorOf(IExecutionContext& context);

}  // namespace keel
