module;

#include <algorithm>
#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <unordered_map>
#include <vector>

#include "Compute/Arithmetic.h"

module Keel.Models;

import Keel.Operations;
import :PrefixIndex;
import :StateCache;
import :StatePool;

namespace keel {
namespace {

/// A chat template ends a prompt with a few tokens, such as those that open the reasoning, that the next turn lacks.
constexpr std::int64_t rewrittenTokens = 8;
constexpr std::int64_t closestMilestones = 512;

std::int64_t lastPageEnd(std::int64_t tokens) {
    return tokens / cachePageTokens * cachePageTokens;
}

std::int64_t promptEndOf(const States& states) {
    return lastPageEnd(states.promptTokens - rewrittenTokens);
}

}  // namespace

std::int64_t StateCache::latest(const States& states, Prefixes prefixes, std::int64_t tokens) const {
    std::int64_t pages = std::min(std::ssize(prefixes), tokens / cachePageTokens);
    while (pages > 0 && !pool_.find(prefixes[pages - 1])) --pages;
    std::int64_t best = pages * cachePageTokens;
    for (const auto& [position, state] : states.own) {
        if (position <= tokens && pool_.has(state)) best = std::max(best, position);
    }
    return best;
}

bool StateCache::canResume(const States& states, Prefixes prefixes, std::int64_t position) const {
    const std::optional<StateRef> start = anyAt(states, prefixes, position);
    return !(start && pool_.isBeingWritten(*start)) && pool_.shouldTakeNow();
}

void StateCache::noteFork(States& states, std::int64_t position, std::int64_t tokens) {
    if (lastPageEnd(tokens) > position) states.forks.insert(lastPageEnd(tokens));
}

void StateCache::reserveDrafts(States& states, std::int64_t tokens, std::int64_t drafts) {
    for (std::int64_t position = tokens + 1; position <= tokens + drafts; ++position) {
        const bool isSnapshot = states.takesSnapshots && position % cachePageTokens == 0;
        states.own.push_back({position, pool_.take(isSnapshot ? StateUse::Latest : StateUse::Step)});
    }
}

void StateCache::advance(States& states, Prefixes prefixes, std::int64_t first, std::int64_t end) {
    states.load = anyAt(states, prefixes, first);
    if (!states.start) noteStart(states, first);
    const std::vector<Wanted> snapshots = snapshotsIn(states, first, end);
    states.forks.erase(states.forks.begin(), states.forks.upper_bound(end));
    const auto atEnd = std::ranges::find(snapshots, end, &Wanted::position);
    const StateUse useOfEnd = atEnd != snapshots.end() ? atEnd->use : StateUse::Step;

    // The sequence reads before it writes, so the slot that it starts from is one of those that it may take.
    const std::optional<StateRef> own = ownAt(states, first);
    const StateHold hold = holdBehind(states, first);
    if (own) pool_.hold(*own, hold);
    const bool isSpent = own && hold == StateHold::None && pool_.useOf(*own) == StateUse::Step;
    states.own.push_back({end, isSpent ? pool_.overwrite(*own, useOfEnd) : pool_.take(useOfEnd)});
    for (const auto [position, use] : snapshots) {
        if (position == end) continue;
        if (const std::optional<StateRef> state = pool_.takeSpare(use)) states.own.push_back({position, *state});
    }
    if (states.load) pool_.noteRead(*states.load);

    states.stores.clear();
    for (const States::At& at : states.own) {
        if (at.position > first && pool_.has(at.state)) states.stores.push_back(at);
    }
}

void StateCache::tidy(States& states, std::int64_t position) {
    std::int64_t lastLatest = 0;
    for (const auto& [at, state] : states.own) {
        if (pool_.has(state) && at <= position && pool_.useOf(state) == StateUse::Latest)
            lastLatest = std::max(lastLatest, at);
    }
    std::erase_if(states.own, [&](const States::At& own) {
        if (!pool_.has(own.state)) return true;
        if (own.position == position) return false;
        const StateUse use = pool_.useOf(own.state);
        const StateHold hold = holdBehind(states, own.position);
        const bool isSpent = use == StateUse::Step || (use == StateUse::Latest && own.position < lastLatest);
        pool_.hold(own.state, hold);
        if (own.position < position && !(isSpent && hold == StateHold::None)) return false;
        pool_.discard(own.state);
        return true;
    });
}

void StateCache::shrink(States& states, std::int64_t tokens) {
    std::erase_if(states.own, [&](const States::At& own) {
        if (!pool_.has(own.state)) return true;
        if (own.position > tokens) pool_.disown(own.state);
        return own.position > tokens;
    });
    const auto last = std::ranges::max_element(states.own, {}, &States::At::position);
    if (last != states.own.end()) pool_.hold(last->state, StateHold::Kept);
}

void StateCache::publish(const States& states, Prefixes prefixes) {
    const std::optional<StateRef> state = ownAt(states, std::ssize(prefixes) * cachePageTokens);
    if (state && pool_.useOf(*state) != StateUse::Step) pool_.label(*state, prefixes.back());
}

std::optional<StateRef> StateCache::ownAt(const States& states, std::int64_t position) const {
    for (const States::At& own : states.own) {
        if (own.position == position && pool_.has(own.state)) return own.state;
    }
    return std::nullopt;
}

std::optional<StateRef> StateCache::anyAt(const States& states, Prefixes prefixes, std::int64_t position) const {
    if (position == 0) return std::nullopt;
    const std::optional<StateRef> own = ownAt(states, position);
    return own ? own : pool_.find(prefixes[position / cachePageTokens - 1]).value();
}

std::vector<StateCache::Wanted> StateCache::snapshotsIn(const States& states, std::int64_t first,
                                                        std::int64_t end) const {
    std::vector<Wanted> wanted;
    if (!states.takesSnapshots || lastPageEnd(end) <= first) return wanted;
    const auto want = [&](std::int64_t position, StateUse use) {
        if (position > first && position <= end && std::ranges::count(wanted, position, &Wanted::position) == 0)
            wanted.push_back({position, use});
    };
    const std::int64_t promptEnd = promptEndOf(states);
    for (const std::int64_t fork : states.forks) want(fork, fork == promptEnd ? StateUse::PromptEnd : StateUse::Fork);
    want(promptEnd, StateUse::PromptEnd);
    const std::int64_t spacing = std::max(
        roundUp(ceilDiv(promptEnd, pool_.quotaOf(StateUse::Milestone) + 1), cachePageTokens), closestMilestones);
    for (std::int64_t position = lastPageEnd(states.start.value()) + spacing; position < promptEnd; position += spacing)
        want(position, StateUse::Milestone);
    if (lastPageEnd(end) > promptEnd) want(lastPageEnd(end), StateUse::Latest);
    return wanted;
}

// A chat's last turn is of little more use once this one has its own snapshot, so that is left to age.
void StateCache::noteStart(States& states, std::int64_t position) {
    states.start = position;
    if (!states.load) return;
    const StateUse use = pool_.useOf(*states.load);
    const bool isOfLastTurn = (use == StateUse::PromptEnd || use == StateUse::Latest) && position < promptEndOf(states);
    if (!isOfLastTurn) pool_.refresh(*states.load);
}

StateHold StateCache::holdBehind(const States& states, std::int64_t position) const noexcept {
    return keepsSteps_ && position >= states.promptTokens ? StateHold::Kept : StateHold::None;
}

}  // namespace keel
