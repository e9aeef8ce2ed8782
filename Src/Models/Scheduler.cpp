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

module Keel.Models;

import Keel.Operations;
import :Cache;
import :Engine;
import :Scheduler;

namespace keel {
namespace {

// Any colder and logits divided by it may overflow, while the draw is the greedy one all the same.
constexpr float coldestTemperature = 1e-6F;

std::uint64_t numberOf(SequenceId id) {
    return static_cast<std::uint64_t>(id);
}

bool isEmpty(const Progress& progress) {
    return progress.tokens.empty() && progress.completions.empty();
}

}  // namespace

Scheduler::Scheduler(Engine& engine, std::vector<std::int32_t> modelStopIds, int stepsInFlight)
    : engine_(engine), cache_(engine.cache()), modelStopIds_(std::move(modelStopIds)), stepsInFlight_(stepsInFlight) {}

SequenceId Scheduler::submit(Request request, Progress* report) {
    if (request.continues) {
        requireContinuable(*request.continues);
        request.keep = true;
    }
    requireCapacity("the prompt with its maxTokens", tokensToReserve(request));
    if (request.sampling.temperature < coldestTemperature) request.sampling.temperature = 0;

    const SequenceId id = request.continues ? *request.continues : SequenceId{++named_};
    Sequence& sequence = sequences_[id];
    sequence.stage = Stage::Waiting;
    sequence.request = std::move(request);
    sequence.completion = {.sequence = id};
    sequence.report = report != nullptr ? report : &unreported_;
    waiting_.push_back(&sequence);
    return id;
}

Progress Scheduler::step() {
    while (admit()) {
    }
    if (!running_.empty()) decode();
    // Whatever there is to report comes first, since the caller may release a sequence on seeing it.
    if (running_.empty() && !waiting_.empty() && isEmpty(unreported_)) failFirstWaiting();
    return std::exchange(unreported_, {});
}

void Scheduler::advance() {
    if (admit()) return;
    if (running_.empty()) failFirstWaiting();
    decode();
}

bool Scheduler::isIdle() const noexcept {
    return waiting_.empty() && running_.empty() && isEmpty(unreported_);
}

void Scheduler::cancel(SequenceId id) {
    Sequence* const sequence = find(id);
    if (sequence != nullptr && sequence->stage != Stage::Ended) end(*sequence, StopReason::Cancelled);
}

void Scheduler::release(SequenceId id) {
    cancel(id);
    if (Sequence* const sequence = find(id)) cache_.resize(sequence->pages, 0);
    sequences_.erase(id);
}

template <class Work>
auto Scheduler::withPages(std::string_view what, std::int64_t tokens, const Work& work) {
    requireCapacity(what, tokens);
    Pages pages;
    while (!cache_.hasRoom(pages, tokens)) {
        if (running_.empty()) failCacheFull(what, tokens);
        decode();
    }
    const auto giveBack = [this](Pages* lent) { cache_.resize(*lent, 0); };
    const std::unique_ptr<Pages, decltype(giveBack)> loan{&pages, giveBack};
    cache_.resize(pages, tokens);
    return work(pages);
}

std::vector<float> Scheduler::score(std::span<const std::int32_t> ids) {
    return withPages("the text", std::ssize(ids), [&](Pages& pages) { return engine_.score(pages, ids); });
}

GeneratorProfile Scheduler::profile(std::span<const std::int32_t> prompt) {
    return withPages("the prompt", std::ssize(prompt), [&](Pages& pages) {
        slots_.clear();  // A step in flight is lost, and will be run again.
        return engine_.profile(pages, prompt);
    });
}

void Scheduler::warmUp() {
    if (!sequences_.empty()) {
        throw std::logic_error("a warm-up clears the cache, so no sequence may be waiting, running or kept");
    }
    engine_.network().warmUp();
}

Scheduler::Sequence* Scheduler::find(SequenceId id) {
    if (numberOf(id) == 0 || numberOf(id) > named_) {
        throw std::invalid_argument(formatted("this generator never had a sequence {}", numberOf(id)));
    }
    const auto found = sequences_.find(id);
    return found != sequences_.end() ? &found->second : nullptr;
}

void Scheduler::requireContinuable(SequenceId id) {
    const auto refuse = [id](std::string_view why) {
        throw std::invalid_argument(formatted("sequence {} cannot be continued: {}", numberOf(id), why));
    };
    const Sequence* const sequence = find(id);
    if (sequence == nullptr) refuse("it was released, or never kept");
    if (sequence->stage != Stage::Ended || std::ranges::count(unreported_.completions, id, &Completion::sequence) > 0) {
        refuse("the completion of its last request has not been returned yet");
    }
}

std::int64_t Scheduler::tokensAllowed(const Request& request) const {
    return std::min(request.maxTokens, engine_.plan().context - std::ssize(request.prompt));
}

std::int64_t Scheduler::tokensLeft(const Sequence& sequence) const {
    return tokensAllowed(sequence.request) - std::ssize(sequence.completion.ids);
}

std::int64_t Scheduler::tokensToReserve(const Request& request) const {
    const std::int64_t allowed = tokensAllowed(request);
    return allowed > 0 || request.keep ? std::ssize(request.prompt) + allowed : 0;
}

/// Starts the first waiting request, if there is room for it.
bool Scheduler::admit() {
    if (waiting_.empty() || std::ssize(running_) == engine_.plan().sequences) return false;
    Sequence& sequence = *waiting_.front();
    const Request& request = sequence.request;
    const std::int64_t reserved = tokensToReserve(request);
    if (!cache_.hasRoom(sequence.pages, reserved)) return false;

    // The first new token comes from the prompt's last row, so that row runs even if the cache holds it.
    const bool generates = tokensLeft(sequence) > 0;
    const auto reusable = std::span{request.prompt}.first(request.prompt.size() - (generates ? 1 : 0));
    const std::int64_t shared = std::ranges::mismatch(sequence.cached, reusable).in1 - sequence.cached.begin();
    sequence.cached.resize(cache_.rewind(sequence.pages, shared));
    cache_.resize(sequence.pages, reserved);
    cache_.noteWritten(sequence.pages, std::ssize(request.prompt));

    std::int32_t token = 0;
    if (reserved > 0 && sequence.cached.size() < request.prompt.size()) {
        token = engine_.prefill(sequence.pages, request.prompt, std::ssize(sequence.cached), request.sampling);
        sequence.completion.prefilledTokens = std::ssize(request.prompt) - std::ssize(sequence.cached);
        sequence.cached = request.prompt;
    }
    running_.push_back(&sequence);
    waiting_.pop_front();
    sequence.stage = Stage::Running;
    generates ? deliver(sequence, token) : endIfAtLimit(sequence);
    return true;
}

/// Collects one step, with the next already enqueued. Once a sequence has started or ended, the slots are set anew,
/// but only after the step in flight has served those that are still in it.
void Scheduler::decode() {
    const auto hasEnded = [](const Sequence* sequence) { return sequence == nullptr; };
    if (slots_ != running_ && (engine_.stepsInFlight() == 0 || std::ranges::all_of(slots_, hasEnded))) beginSteps();
    if (slots_ == running_) {
        std::int64_t steps = stepsInFlight_;
        for (const Sequence* sequence : running_) steps = std::min(steps, tokensLeft(*sequence));
        while (engine_.stepsInFlight() < steps) engine_.enqueueStep();
    }
    const std::span<const std::int32_t> tokens = engine_.collectStep();
    for (std::size_t slot = 0; slot < slots_.size(); ++slot) {
        if (hasEnded(slots_[slot])) continue;
        Sequence& sequence = *slots_[slot];
        sequence.cached.push_back(sequence.completion.ids.back());
        deliver(sequence, tokens[slot]);
    }
}

void Scheduler::beginSteps() {
    std::vector<BatchSlot> slots;
    slots.reserve(running_.size());
    for (const Sequence* sequence : running_) {
        slots.push_back(
            {&sequence->pages, sequence->cached, sequence->completion.ids.back(), sequence->request.sampling});
    }
    engine_.beginSteps(slots);
    slots_ = running_;
}

void Scheduler::deliver(Sequence& sequence, std::int32_t token) {
    if (token < 0) return end(sequence, StopReason::NotFinite);
    sequence.completion.ids.push_back(token);
    sequence.report->tokens.push_back({sequence.completion.sequence, token});

    const auto& stopIds = sequence.request.stopIds;
    if (std::ranges::count(stopIds ? *stopIds : modelStopIds_, token) > 0) return end(sequence, StopReason::StopToken);
    endIfAtLimit(sequence);
}

void Scheduler::endIfAtLimit(Sequence& sequence) {
    if (tokensLeft(sequence) > 0) return;
    const bool hasAll = std::ssize(sequence.completion.ids) == sequence.request.maxTokens;
    end(sequence, hasAll ? StopReason::MaxTokens : StopReason::ContextFull);
}

void Scheduler::end(Sequence& sequence, StopReason reason) {
    if (std::exchange(sequence.stage, Stage::Ended) == Stage::Waiting) {
        waiting_.erase(std::ranges::find(waiting_, &sequence));
    } else {
        std::erase(running_, &sequence);
        std::ranges::replace(slots_, &sequence, static_cast<Sequence*>(nullptr));
    }
    const SequenceId id = sequence.completion.sequence;
    sequence.completion.stopReason = reason;
    sequence.report->completions.push_back(std::move(sequence.completion));
    cache_.noteWritten(sequence.pages, std::ssize(sequence.cached));  // By the step that may be in flight.
    cache_.resize(sequence.pages, sequence.request.keep ? std::ssize(sequence.cached) : 0);
    if (!sequence.request.keep) sequences_.erase(id);
}

void Scheduler::requireCapacity(std::string_view what, std::int64_t tokens) const {
    if (const std::int64_t capacity = engine_.plan().cache.pages * cachePageTokens; tokens > capacity) {
        throw std::invalid_argument(
            formatted("{} needs {} tokens of cache, and the whole cache has {}", what, tokens, capacity));
    }
}

void Scheduler::failCacheFull(std::string_view what, std::int64_t tokens) const {
    const CacheSizes& sizes = engine_.plan().cache;
    const auto share = [](std::int64_t held, std::int64_t pages) {
        return formatted("{} of the {}", held * cachePageTokens, pages * cachePageTokens);
    };
    const std::string inRings =
        sizes.hasRings() ? ", and " + share(cache_.heldRingPages(), sizes.ringPages) + " in sliding layers" : "";
    throw CacheFull{formatted("{} needs {} tokens of cache, and kept sequences hold {}{}: release one", what, tokens,
                              share(cache_.heldPages(), sizes.pages), inRings)};
}

void Scheduler::failFirstWaiting() const {
    const Sequence& sequence = *waiting_.front();
    failCacheFull(formatted("sequence {}", numberOf(sequence.completion.sequence)), tokensToReserve(sequence.request));
}

}  // namespace keel
