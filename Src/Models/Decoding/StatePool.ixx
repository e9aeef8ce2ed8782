/// The slots that hold recurrent layers' states, and which of them is given up first.
module;

#include <cstdint>
#include <optional>
#include <unordered_map>
#include <vector>

module Keel.Models:StatePool;

import :PrefixIndex;

namespace keel {

/// Why a state was stored. All but a step are snapshots: they are at the end of a page, and never change.
enum class StateUse : std::uint8_t {
    Step,       ///< Only to go on from.
    Latest,     ///< The last whole page of an answer, for a next turn that repeats the answer.
    Milestone,  ///< On the way through a long prompt, for an edit.
    PromptEnd,  ///< For a next turn that rewrites the answer, or asks for another.
    Fork,       ///< Where two texts were seen to part.
    Shared,     ///< A fork that a further request has started from.
};

/// What may evict a state.
enum class StateHold : std::uint8_t {
    None,     ///< A better snapshot, too.
    Kept,     ///< Only a sequence that has no other slot to run in.
    Running,  ///< Nothing.
};

/// Names a state, which may have been evicted since.
struct StateRef {
    std::int32_t slot = 0;
    std::uint64_t name = 0;
};

/// A state belongs to the sequence that stored it. One that is labelled with a prefix outlasts its owner.
///
/// A pass reads and writes its sequences' slots in no order, so a slot that it uses is not given out until it ends.
class StatePool {
public:
    StatePool(std::int64_t slots, std::int64_t snapshots);

    /// With this many of its kind, a new snapshot evicts only one of those.
    std::int64_t quotaOf(StateUse use) const noexcept;
    bool has(StateRef state) const noexcept { return slots_[state.slot].name == state.name; }
    StateUse useOf(StateRef state) const noexcept { return slots_[state.slot].use; }
    bool isBeingWritten(StateRef state) const noexcept { return slots_[state.slot].writtenIn == pass_; }
    /// Not if this pass has no slot left, or only a precious one while the next would have a cheaper.
    bool shouldTakeNow() const;

    /// A slot for a running sequence to write in this pass, of which there must be one.
    StateRef take(StateUse use);
    /// The same in place of one of its own states, which no other sequence reads.
    StateRef overwrite(StateRef state, StateUse use);
    /// A slot for a snapshot, unless all that it could evict are worth more.
    std::optional<StateRef> takeSpare(StateUse use);
    void noteRead(StateRef state) noexcept { slots_[state.slot].readIn = pass_; }
    void endPass() noexcept { ++pass_; }

    void hold(StateRef state, StateHold hold) noexcept { slots_[state.slot].hold = hold; }
    /// A request has started from it, so it is as good as new.
    void refresh(StateRef state) noexcept;
    void disown(StateRef state);
    /// Frees it, even if it is labelled.
    void discard(StateRef state);
    void clear();

    std::optional<StateRef> find(PrefixId prefix) const;
    /// Unless another state has that label.
    void label(StateRef state, PrefixId prefix);
    void unlabel(PrefixId prefix);

private:
    struct Record {
        std::uint64_t name = 0;  ///< Zero if the slot is free.
        StateUse use = StateUse::Step;
        StateHold hold = StateHold::None;
        bool isOwned = false;
        std::optional<PrefixId> prefix;
        std::int64_t worth = -1;
        std::uint64_t readIn = 0;
        std::uint64_t writtenIn = 0;
    };

    static bool isCheaper(const Record& a, const Record& b) noexcept;
    bool isAvailable(const Record& slot) const noexcept;
    /// The available slot that is worth least, among all or among those of one use.
    std::optional<StateRef> cheapest(std::optional<StateUse> use = {}) const;
    std::int64_t worthOfNew(StateUse use) const noexcept;

    std::vector<Record> slots_;
    std::int64_t snapshots_;
    std::unordered_map<PrefixId, std::int32_t> labelled_;
    std::uint64_t named_ = 0;
    std::uint64_t pass_ = 1;
    std::int64_t clock_ = 0;  ///< Counts the snapshots that prompts have wanted.
};

}  // namespace keel
