module;

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

module Keel.Models;

import :PrefixIndex;
import :StatePool;

namespace keel {

StatePool::StatePool(std::int64_t slots, std::int64_t snapshots) : slots_(slots), snapshots_(snapshots) {}

// A prompt that misses its snapshot wants a fork and milestones. Without a bound, they would make the next miss too.
std::int64_t StatePool::quotaOf(StateUse use) const noexcept {
    if (use == StateUse::Milestone) return std::min(snapshots_ / 2, snapshots_ / 8 + 3);
    return use == StateUse::Fork ? snapshots_ / 8 + 1 : std::numeric_limits<std::int64_t>::max();
}

bool StatePool::shouldTakeNow() const {
    const std::optional<StateRef> victim = cheapest();
    if (!victim) return false;
    const Record& next = slots_[victim->slot];
    if (next.hold == StateHold::None && next.use != StateUse::Fork && next.use != StateUse::Shared) return true;
    return std::ranges::none_of(slots_, [&](const Record& slot) { return isCheaper(slot, next); });
}

StateRef StatePool::take(StateUse use) {
    return overwrite(cheapest().value(), use);
}

StateRef StatePool::overwrite(StateRef state, StateUse use) {
    discard(state);
    slots_[state.slot] = {.name = ++named_,
                          .use = use,
                          .hold = StateHold::Running,
                          .isOwned = true,
                          .worth = worthOfNew(use),
                          .writtenIn = pass_};
    return {state.slot, named_};
}

std::optional<StateRef> StatePool::takeSpare(StateUse use) {
    if (use != StateUse::Latest) ++clock_;
    std::optional<StateRef> victim = cheapest();
    const bool evicts = victim && victim->name != 0;
    if (evicts && std::ranges::count(slots_, use, &Record::use) >= quotaOf(use)) victim = cheapest(use);
    if (!victim || slots_[victim->slot].hold != StateHold::None || slots_[victim->slot].worth > worthOfNew(use))
        return std::nullopt;
    const StateRef state = overwrite(*victim, use);
    hold(state, StateHold::None);
    return state;
}

void StatePool::refresh(StateRef state) noexcept {
    Record& slot = slots_[state.slot];
    if (slot.use == StateUse::Fork) slot.use = StateUse::Shared;
    slot.worth = worthOfNew(slot.use);
}

void StatePool::disown(StateRef state) {
    Record& slot = slots_[state.slot];
    slot.isOwned = false;
    slot.hold = StateHold::None;
    if (!slot.prefix) discard(state);
}

void StatePool::discard(StateRef state) {
    Record& slot = slots_[state.slot];
    if (slot.prefix) labelled_.erase(*slot.prefix);
    slot = {.readIn = slot.readIn, .writtenIn = slot.writtenIn};
}

void StatePool::clear() {
    std::ranges::fill(slots_, Record{});
    labelled_.clear();
}

std::optional<StateRef> StatePool::find(PrefixId prefix) const {
    const auto found = labelled_.find(prefix);
    if (found == labelled_.end()) return std::nullopt;
    return StateRef{found->second, slots_[found->second].name};
}

void StatePool::label(StateRef state, PrefixId prefix) {
    Record& slot = slots_[state.slot];
    if (!slot.prefix && labelled_.emplace(prefix, state.slot).second) slot.prefix = prefix;
}

void StatePool::unlabel(PrefixId prefix) {
    const std::optional<StateRef> state = find(prefix);
    if (!state) return;
    labelled_.erase(prefix);
    slots_[state->slot].prefix.reset();
    if (!slots_[state->slot].isOwned) discard(*state);
}

bool StatePool::isCheaper(const Record& a, const Record& b) noexcept {
    if (a.hold != b.hold) return a.hold < b.hold;
    return a.worth != b.worth ? a.worth < b.worth : a.name < b.name;
}

bool StatePool::isAvailable(const Record& slot) const noexcept {
    return slot.hold != StateHold::Running && slot.readIn != pass_ && slot.writtenIn != pass_;
}

// A search is rare and short: a step overwrites its own slot, and memory has room for few.
std::optional<StateRef> StatePool::cheapest(std::optional<StateUse> use) const {
    const Record* best = nullptr;
    for (const Record& slot : slots_) {
        if (isAvailable(slot) && slot.use == use.value_or(slot.use) && (best == nullptr || isCheaper(slot, *best)))
            best = &slot;
    }
    if (best == nullptr) return std::nullopt;
    return StateRef{static_cast<std::int32_t>(best - slots_.data()), best->name};
}

// The least recently used goes first, but those that are likelier to be used have a head start.
std::int64_t StatePool::worthOfNew(StateUse use) const noexcept {
    const std::int64_t headStart = snapshots_ / 2 + 2;
    switch (use) {
        case StateUse::Milestone:
        case StateUse::PromptEnd: return clock_ + headStart;
        case StateUse::Fork: return clock_ + headStart + 2;  // It must outlast the end of its own prompt.
        case StateUse::Shared: return clock_ + 4 * headStart;
        default: return clock_;
    }
}

}  // namespace keel
