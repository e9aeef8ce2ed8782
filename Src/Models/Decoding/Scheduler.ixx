/// Which rows of which sequences make up each pass. It knows no engine.
module;

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

module Keel.Models:Scheduler;

import :Cache;
import :Generator;
import :Sequence;
import :Span;
import :Speculator;
import :Steerer;

namespace keel {

/// Members that the generator has too keep its contracts. Requests and ids must be valid for the model.
///
/// Passes run in order, so a page can change hands as soon as the last pass that uses it is planned. A pass in flight
/// for a sequence that has ended is harmless too: it writes past what is published or kept.
class Scheduler {
public:
    /// The speculator may be null.
    Scheduler(const PassLimits& limits, Cache& cache, Speculator* speculator, std::vector<std::int32_t> modelStopIds);

    /// The request's progress goes to `report`, which must last until it ends, or by default to takeProgress().
    SequenceId submit(Request request, Progress* report = nullptr);
    /// The length at which it must end. Refuses one that the whole cache cannot hold, and reads nothing that changes.
    std::int64_t lengthOf(const Request& request) const;
    void cancel(SequenceId id);
    void release(SequenceId id);
    Progress takeProgress();
    bool isIdle() const noexcept;
    bool hasRunning() const noexcept { return !running_.empty(); }
    bool hasSequences() const noexcept { return !sequences_.empty(); }

    /// Plans a pass, while at most one is in flight. It is empty if nothing can run, or not before that one is
    /// complete. The spans last until the next call of any member.
    std::span<const Span> nextPass(bool startsRequests);
    /// For the only pass in flight, whose sequences' texts are therefore known.
    void steerPass(Steerer& steerer);
    /// Takes the draws of the oldest pass in flight.
    void completePass(const Draws& draws);
    /// After a pass has failed, nothing in the cache can be trusted. Every sequence will be computed again.
    void restart();

    /// Throws CacheFull if the last pass was empty because only kept sequences hold the room that a request needs.
    void requireProgress() const;
    void requireCapacity(std::string_view what, std::int64_t tokens) const;
    [[noreturn]] void failCacheFull(std::string_view what, std::int64_t tokens) const;

private:
    /// A sequence whose text ends in a pass. It is null if it has ended since.
    struct Awaited {
        Sequence* sequence = nullptr;
        std::int64_t firstDraw = 0;
    };
    struct Pass {
        std::vector<Awaited> awaited;
        std::int64_t draws = 0;
        bool hasDrafts = false;
    };

    enum class Start : std::uint8_t { Running, Ended, NoRoom };

    // In Scheduler.cpp: a request's life.
    Sequence* find(SequenceId id);
    void requireContinuable(SequenceId id);
    std::span<const std::int32_t> stopIdsOf(const Sequence& sequence) const noexcept;
    void takeDraws(Sequence& sequence, const Draws& draws, std::int64_t first);
    bool deliver(Sequence& sequence, const Draws& draws, std::int64_t draw);
    bool endIfAtLimit(Sequence& sequence);
    void end(Sequence& sequence, StopReason reason);

    // In Batching.cpp: what goes into a pass.
    bool makeRoom();
    void preempt(Sequence& sequence);
    std::int64_t longestOfItsKind(const Sequence& sequence) const noexcept;
    bool evictKept(const Sequence& except);
    void dropCache(Sequence& sequence);
    std::int64_t promptBacklog(bool startsRequests) const;
    std::int64_t promptBudget(std::int64_t backlog) const;
    bool speculate();
    Start startFirstWaiting();
    bool findRoom(Sequence& sequence);
    void noteForks(Sequence& sequence) const;
    std::int64_t addSpan(Pass& pass, Sequence& sequence, std::int64_t mostRows);

    const PassLimits& limits_;
    Cache& cache_;
    Speculator* speculator_;
    std::vector<std::int32_t> modelStopIds_;
    std::map<SequenceId, Sequence> sequences_;
    std::uint64_t named_ = 0;
    std::deque<Sequence*> waiting_;
    std::vector<Sequence*> running_;  ///< Oldest first. Only the last can have more than one row ready.
    std::deque<Pass> inFlight_;
    std::vector<Span> spans_;
    bool isStuck_ = false;
    Progress unreported_;
};

}  // namespace keel
