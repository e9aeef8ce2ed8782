#include "Chat/Grammar/RegexCost.h"

#include <algorithm>
#include <cstdint>
#include <ranges>
#include <utility>
#include <vector>

#include "Common/Require.h"

namespace keel::chat {
namespace {

constexpr std::size_t mostStates = 4096;
constexpr int lettersOfLongWord = 8;

/// Thompson's construction.
class Automaton {
public:
    explicit Automaton(const Regex& regex) : states_(1) { add(regex, 0); }

    GrammarCost cost() const {
        GrammarCost cost{.states = size_};
        for (std::size_t state = 0; state < states_.size(); ++state) {
            if (states_[state].takesWords) cost.passes += mostLiveAfter(state);
        }
        return cost;
    }

private:
    struct State {
        std::vector<std::size_t> next;
        bool takesCharacter = false;
        bool takesLetter = false;
        bool takesWords = false;
    };

    std::size_t add(State state, std::size_t size = 1) {
        size_ += size;
        require(size_ <= mostStates, "the regular expression is too large once its repeats are written out");
        states_.push_back(std::move(state));
        return states_.size() - 1;
    }

    /// Returns the first state of a part that leads to `next`.
    std::size_t add(const Regex& regex, std::size_t next) {
        if (regex.kind == Regex::Kind::Character) {
            const CharacterSet& set = regex.characters;
            const auto holds = [&](char32_t code) { return set.contains(code); };
            const bool takesWords = (holds('e') && holds('t')) || (holds(U'\u4E00') && holds(U'\u4EBA'));
            const bool takesLetter = takesWords || std::ranges::any_of(std::views::iota(U'a', U'{'), holds);
            const auto beyondAscii =
                std::ranges::count_if(set.ranges(), [](auto range) { return range.second > 0x7F; });
            return add({{next}, true, takesLetter, takesWords}, 1 + static_cast<std::size_t>(beyondAscii));
        }
        if (regex.kind == Regex::Kind::Choice) {
            State fork;
            for (const Regex& part : regex.parts) fork.next.push_back(add(part, next));
            return add(std::move(fork));
        }
        if (regex.kind == Regex::Kind::Repeat) return addRepeat(regex.parts[0], regex.count, next);
        for (const Regex& part : regex.parts | std::views::reverse) next = add(part, next);
        return regex.parts.empty() ? add({{next}}) : next;
    }

    std::size_t addRepeat(const Regex& part, Count count, std::size_t end) {
        std::size_t next = end;
        if (count.most == unbounded) {
            next = add({{end}});
            const std::size_t body = add(part, next);
            states_[next].next.push_back(body);
        } else {
            for (std::int64_t i = count.least; i < count.most; ++i) next = add({{add(part, next), end}}, 0);
        }
        for (std::int64_t i = 0; i < count.least; ++i) next = add(part, next);
        return next;
    }

    /// While a word is read. The states that take few characters count for less.
    std::size_t mostLiveAfter(std::size_t first) const {
        std::size_t most = 1;
        std::vector<std::size_t> pending = states_[first].next;
        for (int letter = 0; letter < lettersOfLongWord; ++letter) {
            std::vector<bool> seen(states_.size());
            std::vector<std::size_t> after;
            std::size_t quarters = 0;
            while (!pending.empty()) {
                const std::size_t index = pending.back();
                pending.pop_back();
                if (seen[index]) continue;
                seen[index] = true;
                const State& state = states_[index];
                quarters += state.takesWords ? 4 : state.takesCharacter ? 1 : 0;
                if (state.takesCharacter && !state.takesLetter) continue;
                std::vector<std::size_t>& queue = state.takesCharacter ? after : pending;
                queue.insert(queue.end(), state.next.begin(), state.next.end());
            }
            most = std::max(most, quarters / 4);
            pending = std::move(after);
        }
        return most;
    }

    std::vector<State> states_;
    std::size_t size_ = 0;
};

}  // namespace

GrammarCost costOf(const Regex& regex) {
    return Automaton(regex).cost();
}

}  // namespace keel::chat
