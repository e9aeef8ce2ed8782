/// Which sequences run, and in which pages of the cache.
module;

#include <cstdint>
#include <deque>
#include <map>
#include <span>
#include <string_view>
#include <vector>

module Keel.Models:Scheduler;

import :Cache;
import :Engine;
import :Generator;

namespace keel {

/// Members that the generator has too keep its contracts. Requests and ids must be valid for the model.
///
/// A step may still be in flight for a sequence that has ended, and writes one more position of its cache. That is
/// harmless: the position is within the pages reserved for the request and past what a kept sequence relies on, and
/// whoever gets those pages next is behind that step in the queue.
class Scheduler {
public:
    Scheduler(Engine& engine, std::vector<std::int32_t> modelStopIds, int stepsInFlight);

    /// The request's progress goes to `report`, which must last until it ends, or by default to step().
    SequenceId submit(Request request, Progress* report = nullptr);
    Progress step();
    /// Starts one request, or else decodes: no sequence gains more than one token. Some request must be unfinished.
    void advance();
    bool isIdle() const noexcept;
    void cancel(SequenceId id);
    void release(SequenceId id);

    std::vector<float> score(std::span<const std::int32_t> ids);
    GeneratorProfile profile(std::span<const std::int32_t> prompt);
    void warmUp();

private:
    enum class Stage : std::uint8_t { Waiting, Running, Ended };

    struct Sequence {
        Stage stage = Stage::Waiting;
        Request request;
        Completion completion;
        Progress* report = nullptr;
        std::vector<std::int32_t> cached;  ///< The tokens whose keys and values the pages hold.
        Pages pages;
    };

    Sequence* find(SequenceId id);
    void requireContinuable(SequenceId id);
    std::int64_t tokensAllowed(const Request& request) const;
    std::int64_t tokensLeft(const Sequence& sequence) const;
    std::int64_t tokensToReserve(const Request& request) const;

    bool admit();
    void decode();
    void beginSteps();
    void deliver(Sequence& sequence, std::int32_t token);
    void endIfAtLimit(Sequence& sequence);
    void end(Sequence& sequence, StopReason reason);

    /// Decodes until there is room for these tokens, and lends the pages to `work`.
    template <class Work>
    auto withPages(std::string_view what, std::int64_t tokens, const Work& work);
    void requireCapacity(std::string_view what, std::int64_t tokens) const;
    [[noreturn]] void failCacheFull(std::string_view what, std::int64_t tokens) const;
    [[noreturn]] void failFirstWaiting() const;

    Engine& engine_;
    Cache& cache_;
    std::vector<std::int32_t> modelStopIds_;
    int stepsInFlight_;
    std::map<SequenceId, Sequence> sequences_;
    std::uint64_t named_ = 0;
    std::deque<Sequence*> waiting_;
    std::vector<Sequence*> running_;
    std::vector<Sequence*> slots_;  ///< Those that ran when the engine's steps began, and null for any that has ended.
    Progress unreported_;
};

}  // namespace keel
