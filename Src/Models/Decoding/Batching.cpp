// Continuous batching with chunked prefill. Every running sequence gets its next row, and prompts share what is left of
// the pass, in the order they came. Pages are taken as rows need them; when there are none, the youngest sequence gives
// up its own, so the oldest always moves on and none starves.
module;

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "Compute/Arithmetic.h"

module Keel.Models;

import Keel.Operations;
import :Cache;
import :PrefixIndex;
import :Scheduler;
import :Sequence;
import :ShapeBuckets;
import :Span;
import :Speculator;
import :Steerer;

namespace keel {
namespace {

/// A prompt is compared with this many of those that wait behind it.
constexpr std::int64_t mostForksSought = 256;

bool isDecoding(const Sequence* sequence) {
    return sequence->rowsReady() == 1;
}

bool mayNeedAnotherPage(const Sequence* sequence) {
    return roundUp(sequence->cached, cachePageTokens) < sequence->longest;
}

}  // namespace

std::span<const Span> Scheduler::nextPass(bool startsRequests) {
    spans_.clear();
    isStuck_ = false;
    // Until drafts have been checked, nobody knows where their sequences stand.
    if (!inFlight_.empty() && inFlight_.back().hasDrafts) return {};
    if (!makeRoom()) return {};
    const std::int64_t backlog = promptBacklog(startsRequests);
    if (backlog == 0 && !speculate()) return {};

    Pass pass;
    std::int64_t budget = promptBudget(backlog);
    for (Sequence* sequence : running_) {
        if (isDecoding(sequence)) {
            addSpan(pass, *sequence, 1);
        } else if (sequence->rowsReady() > 0) {
            budget = addSpan(pass, *sequence, budget);
        }
    }
    while (startsRequests && budget > 0 && !waiting_.empty() && std::ssize(running_) < limits_.sequences) {
        const Start start = startFirstWaiting();
        if (start == Start::NoRoom) break;
        if (start == Start::Running) budget = addSpan(pass, *running_.back(), budget);
    }
    cache_.endPass();
    if (!spans_.empty()) inFlight_.push_back(std::move(pass));
    return spans_;
}

/// Gives each running sequence a page for its next row. Returns false if that must wait for the pass in flight, which
/// may free some. One that outgrows LongRoPE's short context starts again, since all its keys change.
bool Scheduler::makeRoom() {
    for (Sequence* sequence : running_) {
        cache_.publish(sequence->pages, sequence->cachedText());
        cache_.slide(sequence->pages, sequence->cached);
    }
    for (std::size_t i = 0; i < running_.size();) {
        Sequence& sequence = *running_[i];
        const std::int64_t tokens = sequence.cached + std::min<std::int64_t>(sequence.rowsReady(), 1);
        const bool turnsLong = tokens > longestOfItsKind(sequence);
        if (!turnsLong && cache_.reach(sequence.pages) >= tokens) {
            cache_.grow(sequence.pages, tokens);
            ++i;
        } else if (!inFlight_.empty()) {
            return false;
        } else if (turnsLong) {
            preempt(sequence);
        } else if (running_.size() > 1 || !evictKept(sequence)) {
            preempt(*running_.back());
        }
    }
    return true;
}

/// It keeps its tokens and waits at the head of the queue. Whatever of its pages is not evicted meanwhile, it finds
/// again.
void Scheduler::preempt(Sequence& sequence) {
    waiting_.push_front(&sequence);
    std::erase(running_, &sequence);
    sequence.stage = Sequence::Stage::Waiting;
    sequence.drawsInFlight = 0;
    sequence.drafts.clear();
    dropCache(sequence);
    sequence.pages.scope.isLong = std::ssize(sequence.text) > limits_.shortContext;
    if (speculator_ != nullptr) speculator_->forget(sequence.id());
}

std::int64_t Scheduler::longestOfItsKind(const Sequence& sequence) const noexcept {
    return sequence.pages.scope.isLong ? limits_.context : limits_.shortContext;
}

/// The last resort of a request that has started: the youngest kept sequence will be computed again when it goes on.
bool Scheduler::evictKept(const Sequence& except) {
    const auto kept = std::find_if(sequences_.rbegin(), sequences_.rend(), [&](const auto& entry) {
        return &entry.second != &except && entry.second.cached > 0;
    });
    if (kept == sequences_.rend()) return false;
    dropCache(kept->second);
    return true;
}

void Scheduler::dropCache(Sequence& sequence) {
    cache_.shrink(sequence.pages, 0);
    sequence.cached = 0;
}

/// The rows of prompts that could join the pass, up to a chunk, if none of them finds a prefix to share.
std::int64_t Scheduler::promptBacklog(bool startsRequests) const {
    std::int64_t rows = running_.empty() || isDecoding(running_.back()) ? 0 : running_.back()->rowsReady();
    const std::int64_t places = std::min(std::ssize(waiting_), limits_.sequences - std::ssize(running_));
    for (std::int64_t i = 0; startsRequests && i < places && rows < limits_.chunk; ++i) {
        rows += std::max<std::int64_t>(waiting_[i]->rowsReady(), 1);
    }
    return std::min(rows, limits_.chunk);
}

/// Stops at the end of a shape bucket, where the padding of the next would cost more than leaving some rows for later.
std::int64_t Scheduler::promptBudget(std::int64_t backlog) const {
    if (backlog == 0) return 0;
    const std::int64_t decoding = std::ranges::count_if(running_, isDecoding);
    // With sequences decoding there will be another pass anyway, so far less padding is worth while.
    const std::int64_t cheapPadding = decoding > 0 ? limits_.cheapPadding / 8 : limits_.cheapPadding;
    const std::int64_t trimmed = limits_.mixed.nextPass(decoding + backlog, cheapPadding).rows - decoding;
    const std::int64_t whole = limits_.mixed.holding(decoding + backlog).rows - decoding;
    const bool leavesMost = 2 * trimmed < backlog;  // Such a prompt would crawl through the ends of many passes.
    return std::min(leavesMost ? whole : trimmed, limits_.chunk);
}

/// Gives drafts to the sequences that should gain by them. Returns false if that must wait for the pass in flight,
/// since a guess starts from the latest token.
bool Scheduler::speculate() {
    if (speculator_ == nullptr || !speculator_->suits(std::ssize(running_))) return true;
    std::vector<Guess> guesses;
    for (const Sequence* sequence : running_) {
        // A mask follows the text token by token, and cannot take back a wrong guess.
        if (!isDecoding(sequence) || sequence->request.mask) continue;
        const std::int64_t end =
            std::min({sequence->longest - 1, longestOfItsKind(*sequence), cache_.reach(sequence->pages)});
        const std::int64_t room = end - sequence->cached - 1;
        guesses.push_back({sequence->id(), &sequence->request, sequence->text, std::max<std::int64_t>(room, 0)});
    }
    if (guesses.empty() || !speculator_->chooseLengths(guesses, std::ssize(running_), limits_)) return true;
    if (!inFlight_.empty()) return false;

    speculator_->drafter().draft(guesses);
    for (Guess& guess : guesses) {
        Sequence& sequence = sequences_.at(guess.sequence);
        if (guess.length > 0 && guess.tokens.empty()) speculator_->learn(guess.sequence, 0);
        sequence.drafts = std::move(guess.tokens);
        const std::int64_t tokens = std::ssize(sequence.text);
        sequence.drafts.resize(std::min(std::ssize(sequence.drafts), cache_.reach(sequence.pages) - tokens));
        cache_.reserveDrafts(sequence.pages, tokens, std::ssize(sequence.drafts));
    }
    return true;
}

/// One that has nothing to compute ends at once.
Scheduler::Start Scheduler::startFirstWaiting() {
    Sequence& sequence = *waiting_.front();
    const bool needsCache = sequence.tokensLeft() > 0 || sequence.request.keep;
    while (needsCache && !findRoom(sequence)) {
        if (running_.empty() && sequence.hasStarted() && evictKept(sequence)) continue;
        isStuck_ = running_.empty();
        return Start::NoRoom;
    }
    if (!needsCache || sequence.rowsReady() == 0) {
        endIfAtLimit(sequence);
        return Start::Ended;
    }
    if (!sequence.hasStarted()) sequence.completion.prefilledTokens = sequence.rowsReady();
    running_.push_back(&sequence);
    waiting_.pop_front();
    sequence.stage = Sequence::Stage::Running;
    return Start::Running;
}

/// Gives a waiting sequence all of its text that the cache has, provided that there is room for the rest.
bool Scheduler::findRoom(Sequence& sequence) {
    const std::span<const std::int32_t> reusable = sequence.reusableText();
    const std::int64_t own = cache_.rewind(sequence.pages, std::min(sequence.cached, std::ssize(reusable)));
    sequence.cached = cache_.share(sequence.pages, reusable, own);

    // If only kept sequences could keep it from finishing, the caller hears of that before it starts.
    const std::int64_t tokens =
        running_.empty() && !sequence.hasStarted() ? sequence.longest : std::ssize(sequence.text);
    const bool canBegin = sequence.rowsReady() == 0 || (cache_.reach(sequence.pages) > sequence.cached &&
                                                        cache_.canResume(sequence.pages, sequence.cached));
    if (canBegin && cache_.hasRoom(sequence.pages, tokens, std::ranges::count_if(running_, mayNeedAnotherPage)))
        return true;
    if (sequence.cached > own) dropCache(sequence);
    return false;
}

void Scheduler::noteForks(Sequence& sequence) const {
    for (std::int64_t i = 0; i < std::min(std::ssize(waiting_), mostForksSought); ++i) {
        if (waiting_[i]->pages.scope != sequence.pages.scope) continue;
        Cache::noteFork(sequence.pages, sequence.text, sequence.cached, waiting_[i]->reusableText());
    }
}

/// Returns how many of the rows are left for later prompts: none, unless this one's text is now all planned.
std::int64_t Scheduler::addSpan(Pass& pass, Sequence& sequence, std::int64_t mostRows) {
    if (cache_.needsForks() && !isDecoding(&sequence)) noteForks(sequence);
    const std::int64_t first = sequence.cached;
    sequence.cached = std::min(first + std::min(sequence.rowsReady(), mostRows), cache_.reach(sequence.pages));
    cache_.advance(sequence.pages, first, sequence.cached);
    const bool endsText = sequence.cached >= std::ssize(sequence.text);
    const bool samples = endsText && sequence.tokensLeft() > 0;
    const std::int64_t generated = std::ssize(sequence.completion.ids) + sequence.drawsInFlight;
    const Span& span = spans_.emplace_back(
        Span{.pages = &sequence.pages,
             .text = sequence.cachedText(),
             .first = first,
             .fedFrom = sequence.drawsInFlight > 0 ? std::optional{sequence.lastDraw} : std::nullopt,
             .drafts = sequence.drafts,
             .samples = samples,
             .sampling = sequence.request.sampling,
             .isSteered = samples && isSteered(sequence.request, generated)});
    // Requests that arrive together share too: a pass with a chunk in it stores every key before it reads any.
    if (sequence.cached - first > 1) cache_.publish(sequence.pages, span.text);
    if (!endsText) return 0;

    pass.awaited.push_back({&sequence, pass.draws});
    pass.hasDrafts |= !span.drafts.empty();
    sequence.lastDraw = std::exchange(pass.draws, pass.draws + span.draws());
    sequence.drawsInFlight += span.samples ? 1 : 0;
    return mostRows - (sequence.cached - first);
}

}  // namespace keel
