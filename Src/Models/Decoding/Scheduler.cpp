module;

#include <algorithm>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Common/Require.h"

module Keel.Models;

import :Cache;
import :PrefixIndex;
import :Scheduler;
import :Sequence;
import :Span;
import :Speculator;
import :Steerer;

namespace keel {
namespace {

// Any colder and logits divided by it may overflow, while the draw is the greedy one all the same.
constexpr float coldestTemperature = 1e-6F;

std::uint64_t numberOf(SequenceId id) {
    return static_cast<std::uint64_t>(id);
}

}  // namespace

Scheduler::Scheduler(const PassLimits& limits, Cache& cache, Speculator* speculator,
                     std::vector<std::int32_t> modelStopIds)
    : limits_(limits), cache_(cache), speculator_(speculator), modelStopIds_(std::move(modelStopIds)) {}

SequenceId Scheduler::submit(Request request, Progress* report) {
    if (request.continues) {
        requireContinuable(*request.continues);
        request.keep = true;
    }
    const std::int64_t longest = lengthOf(request);
    if (request.sampling.temperature < coldestTemperature) request.sampling.temperature = 0;

    const SequenceId id = request.continues ? *request.continues : SequenceId{++named_};
    Sequence& sequence = sequences_[id];
    Scope scope{request.scope, std::ssize(request.prompt) > limits_.shortContext};
    const auto reusable = scope == sequence.pages.scope ? sequence.cachedText() : std::span<std::int32_t>{};
    sequence.cached = std::ranges::mismatch(reusable, request.prompt).in1 - reusable.begin();
    cache_.open(sequence.pages, std::ssize(request.prompt), request.keep);
    sequence.cached = cache_.rewind(sequence.pages, sequence.cached);
    sequence.pages.scope = std::move(scope);
    sequence.stage = Sequence::Stage::Waiting;
    sequence.text = std::exchange(request.prompt, {});
    sequence.longest = longest;
    sequence.request = std::move(request);
    sequence.completion = {.sequence = id};
    sequence.report = report != nullptr ? report : &unreported_;
    waiting_.push_back(&sequence);
    return id;
}

std::int64_t Scheduler::lengthOf(const Request& request) const {
    const std::int64_t promptTokens = std::ssize(request.prompt);
    const std::int64_t longest = promptTokens + std::min(request.maxTokens, limits_.context - promptTokens);
    if (longest > promptTokens || request.keep || request.continues) {
        requireCapacity("the prompt with its maxTokens", longest);
    }
    return longest;
}

void Scheduler::cancel(SequenceId id) {
    Sequence* const sequence = find(id);
    if (sequence != nullptr && sequence->stage != Sequence::Stage::Ended) end(*sequence, StopReason::Cancelled);
}

void Scheduler::release(SequenceId id) {
    cancel(id);
    if (Sequence* const sequence = find(id)) cache_.shrink(sequence->pages, 0);
    sequences_.erase(id);
}

Progress Scheduler::takeProgress() {
    return std::exchange(unreported_, {});
}

bool Scheduler::isIdle() const noexcept {
    return waiting_.empty() && running_.empty() && unreported_.tokens.empty() && unreported_.completions.empty();
}

void Scheduler::steerPass(Steerer& steerer) {
    steerer.reset(inFlight_.front().draws);
    for (const auto [sequence, firstDraw] : inFlight_.front().awaited) {
        if (sequence == nullptr || sequence->tokensLeft() == 0) continue;
        const std::int64_t generated = std::ssize(sequence->completion.ids);
        if (!isSteered(sequence->request, generated)) continue;
        std::vector<std::int32_t> drafted = sequence->drafts;
        if (!drafted.empty()) drafted.insert(drafted.begin(), sequence->text.begin(), sequence->text.end());
        const std::span<const std::int32_t> whole = drafted.empty() ? sequence->text : drafted;
        sequence->allowsNothing = false;
        try {
            for (std::int64_t i = 0; i <= std::ssize(sequence->drafts); ++i) {
                sequence->allowsNothing |= !steerer.steer(firstDraw + i, sequence->request, stopIdsOf(*sequence),
                                                          whole.first(sequence->text.size() + i), generated + i);
            }
        } catch (...) {
            end(*sequence, StopReason::Cancelled);
            throw;
        }
    }
}

void Scheduler::completePass(const Draws& draws) {
    for (const auto [sequence, firstDraw] : inFlight_.front().awaited) {
        if (sequence != nullptr && !endIfAtLimit(*sequence)) takeDraws(*sequence, draws, firstDraw);
    }
    inFlight_.pop_front();
}

void Scheduler::restart() {
    inFlight_.clear();
    while (!running_.empty()) preempt(*running_.back());
    for (auto& [id, sequence] : sequences_) dropCache(sequence);
    cache_.clear();
}

void Scheduler::requireProgress() const {
    if (!isStuck_ || waiting_.empty()) return;
    failCacheFull(formatted("sequence {}", numberOf(waiting_.front()->id())), waiting_.front()->longest);
}

void Scheduler::requireCapacity(std::string_view what, std::int64_t tokens) const {
    require(tokens <= cache_.capacity(), "{} needs {} tokens of cache, and the whole cache has {}", what, tokens,
            cache_.capacity());
}

void Scheduler::failCacheFull(std::string_view what, std::int64_t tokens) const {
    throw CacheFull{formatted("{} needs {} tokens of cache, and kept sequences hold {}: release one", what, tokens,
                              cache_.describeHeld())};
}

Sequence* Scheduler::find(SequenceId id) {
    require(numberOf(id) > 0 && numberOf(id) <= named_, "this generator never had a sequence {}", numberOf(id));
    const auto found = sequences_.find(id);
    return found != sequences_.end() ? &found->second : nullptr;
}

void Scheduler::requireContinuable(SequenceId id) {
    const Sequence* const sequence = find(id);
    require(sequence != nullptr, "sequence {} cannot be continued: it was released, or never kept", numberOf(id));
    require(sequence->stage == Sequence::Stage::Ended &&
                std::ranges::count(unreported_.completions, id, &Completion::sequence) == 0,
            "sequence {} cannot be continued: the completion of its last request has not been returned yet",
            numberOf(id));
}

std::span<const std::int32_t> Scheduler::stopIdsOf(const Sequence& sequence) const noexcept {
    return sequence.request.stopIds ? *sequence.request.stopIds : modelStopIds_;
}

/// A draw depends only on its logits, its seed and its position. So a draft that equals the draw before it is just the
/// token that a plain run would have fed back, and the draw after it stands too.
void Scheduler::takeDraws(Sequence& sequence, const Draws& draws, std::int64_t first) {
    const std::span<const std::int32_t> ids = draws.ids.subspan(first);
    const std::vector<std::int32_t> drafts = std::exchange(sequence.drafts, {});
    const std::int64_t accepted = std::ranges::mismatch(drafts, ids).in1 - drafts.begin();
    if (!drafts.empty()) speculator_->learn(sequence.id(), accepted);
    sequence.completion.draftedTokens += std::ssize(drafts);
    --sequence.drawsInFlight;
    for (std::int64_t i = 0; deliver(sequence, draws, first + i) && i < accepted; ++i) {
        sequence.completion.acceptedTokens += ids[i + 1] >= 0 ? 1 : 0;
        ++sequence.cached;
    }
}

/// Returns whether the sequence goes on.
bool Scheduler::deliver(Sequence& sequence, const Draws& draws, std::int64_t draw) {
    const std::int32_t token = draws.ids[draw];
    if (token < 0) {
        end(sequence, sequence.allowsNothing ? StopReason::NothingAllowed : StopReason::NotFinite);
        return false;
    }
    sequence.text.push_back(token);
    sequence.completion.ids.push_back(token);
    sequence.report->tokens.push_back({sequence.id(), token});
    if (const std::optional<int> alternatives = sequence.request.logProbs) {
        const auto found = draws.logProbs.subspan(draw * logProbsPerDraw, 1 + *alternatives);
        const LogProbs logProbs{found.front(), {found.begin() + 1, std::ranges::find(found, -1, &TokenLogProb::id)}};
        sequence.completion.logProbs.push_back(logProbs);
        sequence.report->logProbs.push_back(logProbs);
    }

    if (std::ranges::count(stopIdsOf(sequence), token) == 0) return !endIfAtLimit(sequence);
    end(sequence, StopReason::StopToken);
    return false;
}

bool Scheduler::endIfAtLimit(Sequence& sequence) {
    if (sequence.tokensLeft() > 0) return false;
    const bool hasAll = std::ssize(sequence.completion.ids) == sequence.request.maxTokens;
    end(sequence, hasAll ? StopReason::MaxTokens : StopReason::ContextFull);
    return true;
}

void Scheduler::end(Sequence& sequence, StopReason reason) {
    const SequenceId id = sequence.id();
    if (std::exchange(sequence.stage, Sequence::Stage::Ended) == Sequence::Stage::Waiting) {
        waiting_.erase(std::ranges::find(waiting_, &sequence));
    } else {
        std::erase(running_, &sequence);
        for (Pass& pass : inFlight_) {
            const auto awaited = std::ranges::find(pass.awaited, &sequence, &Awaited::sequence);
            if (awaited != pass.awaited.end()) awaited->sequence = nullptr;
        }
        if (speculator_ != nullptr) speculator_->forget(id);
    }
    sequence.completion.stopReason = reason;
    sequence.report->completions.push_back(std::move(sequence.completion));

    sequence.cached = std::ssize(sequence.cachedText());
    sequence.drawsInFlight = 0;
    sequence.drafts.clear();
    sequence.allowsNothing = false;
    cache_.publish(sequence.pages, sequence.cachedText());
    cache_.slide(sequence.pages, sequence.cached);
    cache_.shrink(sequence.pages, sequence.request.keep ? sequence.cached : 0);
    if (!sequence.request.keep) sequences_.erase(id);
}

}  // namespace keel
