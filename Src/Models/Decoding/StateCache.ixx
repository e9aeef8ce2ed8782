/// Which recurrent states each sequence has, and where it takes snapshots.
module;

#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <unordered_map>
#include <vector>

module Keel.Models:StateCache;

import :PrefixIndex;
import :StatePool;

namespace keel {

struct StateSizes {
    std::int64_t slots = 0;      ///< None, if the model has no recurrent layer.
    std::int64_t snapshots = 0;  ///< Those of them that are left when every pass is as full as it can be.
    bool keepsSteps = false;     ///< Whether the state before each new token stays, as a draft model needs.
};

/// A sequence's states.
struct States {
    /// The state after this many tokens.
    struct At {
        std::int64_t position = 0;
        StateRef state;
    };

    std::vector<At> own;  ///< In no order.
    std::int64_t promptTokens = 0;
    std::optional<std::int64_t> start;  ///< Where the request began to compute.
    bool takesSnapshots = false;
    std::set<std::int64_t> forks;  ///< Ahead of it, where other texts part from its own.

    // What its latest span reads and writes.
    std::optional<StateRef> load;
    std::vector<At> stores;
};

/// Keys can be cut off anywhere, but a state cannot be taken back: a sequence goes on only from where one was stored.
///
/// A pass reads a sequence's state from one slot and writes it to any others, so nothing is ever copied. Only running
/// sequences hold slots for certain. Any other state may be evicted, and is then computed again.
class StateCache {
public:
    /// The names of a text's first page, of its first two, and so on.
    using Prefixes = std::span<const PrefixId>;

    explicit StateCache(const StateSizes& sizes) : keepsSteps_(sizes.keepsSteps), pool_(sizes.slots, sizes.snapshots) {}

    StatePool& pool() noexcept { return pool_; }
    const StatePool& pool() const noexcept { return pool_; }

    /// The latest position up to `tokens` that has a state: the sequence's own, or another's with the same prefix.
    std::int64_t latest(const States& states, Prefixes prefixes, std::int64_t tokens) const;
    /// Whether a sequence that is not running could go on from such a position in this pass. If not, it can once a
    /// pass has ended with fewer running than there are slots.
    bool canResume(const States& states, Prefixes prefixes, std::int64_t position) const;
    /// Another text is the same as far as `tokens`, and the sequence is at `position`.
    static void noteFork(States& states, std::int64_t position, std::int64_t tokens);

    /// Gives a slot to the state after each of the drafts that follow `tokens`. It comes before the pass's spans.
    void reserveDrafts(States& states, std::int64_t tokens, std::int64_t drafts);
    /// Chooses the load and the stores of a span.
    void advance(States& states, Prefixes prefixes, std::int64_t first, std::int64_t end);
    /// Gives back the states that a sequence at this position has no more use for, such as those of wrong drafts.
    void tidy(States& states, std::int64_t position);
    /// The sequence has stopped, and needs nothing past this length.
    void shrink(States& states, std::int64_t tokens);
    /// Lets others find any snapshot that it has at the end of these pages.
    void publish(const States& states, Prefixes prefixes);

private:
    struct Wanted {
        std::int64_t position = 0;
        StateUse use = StateUse::Step;
    };

    std::optional<StateRef> ownAt(const States& states, std::int64_t position) const;
    std::optional<StateRef> anyAt(const States& states, Prefixes prefixes, std::int64_t position) const;
    /// The snapshots to take in a span, the most useful first.
    std::vector<Wanted> snapshotsIn(const States& states, std::int64_t first, std::int64_t end) const;
    void noteStart(States& states, std::int64_t position);
    /// What holds a state once the sequence has passed it.
    StateHold holdBehind(const States& states, std::int64_t position) const noexcept;

    bool keepsSteps_;
    StatePool pool_;
};

}  // namespace keel
