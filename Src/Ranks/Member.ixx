/// What the kinds of rank have in common, and how each is made.
module;

#include <atomic>
#include <chrono>
#include <cstddef>
#include <exception>
#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "Ranks/Roster.h"
#include "Ranks/Transfer.h"

module Keel.Ranks:Member;

import Keel.Compute;
import :Communicator;

namespace keel {

/// The communicator of every context that has one.
class Member : public Communicator {
public:
    Member(int index, std::shared_ptr<Roster> roster);
    ~Member() override;

    Rank rank() const noexcept final { return {index_, roster_->count()}; }
    const std::shared_ptr<Roster>& roster() const noexcept { return roster_; }

    std::vector<Message> exchange(std::span<const std::byte> message) final;
    void announce(std::span<const std::byte> message) final;
    Message awaitAnnouncement() final;
    void abort(std::string_view reason) noexcept final { roster_->fail(index_, reason); }
    void requireWholeGroup() const override { roster_->requireWhole(); }
    std::span<const std::unique_ptr<IExecutionContext>> ownedRanks() const noexcept final;

    /// Every rank's value, in the order of the ranks.
    template <class Plain>
    std::vector<Plain> gather(const Plain& own) {
        std::vector<Plain> all(roster_->count());
        pass({Collective::AllGather, DType::U8, sizeof own, &own, all.data()});
        return all;
    }

    /// Calls `work`. If that throws, the other ranks learn why.
    void abortOnError(const std::function<void()>& work);

    /// Enqueues a collective on this rank's context.
    virtual void run(const Transfer& transfer, IExecutionContext& context) = 0;
    /// The same, but later work need not wait for it until `finish` is given its result's address.
    virtual void start(const Transfer& transfer, IExecutionContext& context) { run(transfer, context); }
    virtual void finish(const void* /*result*/) {}
    virtual std::size_t ncclBytes() const noexcept { return 0; }

    /// Gathers or broadcasts host memory, and waits.
    virtual void pass(const Transfer& transfer) = 0;
    virtual void send(std::span<const std::byte> announcement) = 0;
    virtual Message receive() = 0;

    std::vector<std::unique_ptr<IExecutionContext>> owned;
    std::atomic<bool> areOwnedAtWork{false};

private:
    int index_;
    std::shared_ptr<Roster> roster_;
};

/// Null for a context that has joined no group.
Member* memberOf(IExecutionContext& context) noexcept;

/// Calls `work` with each index below `count`: with 0 on this thread, and with the others on their own. They stand for
/// the ranks from `firstRank` on. It fails as forEachRank does.
void runTogether(Roster& roster, int firstRank, int count, const std::function<void(int)>& work);

/// Ranks that are threads of this process. If each has cores to itself, they spin for a moment before they sleep.
std::vector<std::unique_ptr<Member>> makeThreadRanks(const std::shared_ptr<Roster>& roster, bool haveOwnCores);

/// One of the ranks of an MPI_Comm, or with null of MPI_COMM_WORLD, for which it starts MPI if need be.
std::unique_ptr<Member> makeMpiRank(const void* mpiComm, std::chrono::milliseconds timeout);

/// A GPU's rank, whose collectives go over NCCL and whose messages go through `host`.
std::unique_ptr<Member> makeNcclRank(IExecutionContext& context, const std::shared_ptr<Member>& host);
/// One with nothing but an application's ncclComm_t.
std::unique_ptr<Member> makeNcclRank(IExecutionContext& context, void* ncclComm, std::chrono::milliseconds timeout);

/// A process's place among the ranks on its machine.
struct Neighbours {
    int index = 0;
    int sharingCores = 0;  ///< How many may run on the same cores, itself included.
};

/// All ranks call this. From then on messages name their machines.
Neighbours meetNeighbours(Member& member);

}  // namespace keel
