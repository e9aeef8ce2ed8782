module;

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <new>
#include <span>
#include <stdexcept>
#include <string_view>
#include <utility>
#include <vector>

module Keel.Models;

import :Cache;
import :DecoderPlan;
import :Engine;
import :PassLoop;
import :PrefixIndex;
import :Scheduler;
import :ShapeBuckets;
import :Span;
import :Speculator;
import :Steerer;

namespace keel {

PassLoop::PassLoop(IExecutionContext& context, const ModelConfig& model, DecoderPlan plan, const WeightsView& weights,
                   const GeneratorOptions& options, Speculator* speculator)
    : engine_(context, model, std::move(plan), weights, {options.replay, options.onProgress, options.memory}),
      cache_(engine_.plan().cache, engine_.plan().states, options.sharePrefixes),
      scheduler_(engine_.plan().limits, cache_, speculator, model.stopIds),
      steerer_(model.vocabulary) {}

void PassLoop::steerIfDue() {
    if (!engine_.awaitsSteering() || engine_.passesInFlight() > 1) return;
    scheduler_.steerPass(steerer_);
    engine_.steer(steerer_);
}

void PassLoop::completeOldestPass() {
    steerIfDue();
    scheduler_.completePass(engine_.collect());
}

template <class Work>
void PassLoop::restartOnFailure(const Work& work) try {
    work();
} catch (const std::bad_alloc&) {
    throw;  // The bookkeeping may be half done, and the generator will refuse to go on.
} catch (...) {
    engine_.abandon();
    scheduler_.restart();
    throw;
}

template <class Work>
void PassLoop::forEachChunk(std::string_view what, std::span<const std::int32_t> text, std::int64_t mostRows,
                            const Work& work) {
    const std::int64_t tokens = std::ssize(text);
    scheduler_.requireCapacity(what, tokens);
    Pages pages{.scope = {.isLong = tokens > engine_.plan().limits.shortContext}};
    while (!cache_.hasRoom(pages, tokens) || !cache_.canResume(pages, 0)) {
        if (!scheduler_.hasRunning()) scheduler_.failCacheFull(what, tokens);
        advance(false);
    }
    restartOnFailure([&] {
        while (engine_.passesInFlight() > 0) completeOldestPass();
    });
    try {
        for (std::int64_t first = 0, end = 0; first < tokens; first = end) {
            cache_.slide(pages, first);
            end = std::min({first + mostRows, tokens, cache_.reach(pages)});
            cache_.advance(pages, first, end);
            cache_.endPass();
            work(Span{.pages = &pages, .text = text.first(end), .first = first});
        }
    } catch (...) {
        engine_.abandon();
        cache_.shrink(pages, 0);
        throw;
    }
    cache_.shrink(pages, 0);
}

void PassLoop::advance(bool startsRequests) {
    restartOnFailure([&] {
        while (engine_.wantsPass()) {
            steerIfDue();
            const std::span<const Span> spans = scheduler_.nextPass(startsRequests);
            if (spans.empty()) break;
            engine_.enqueue(spans);
        }
        if (engine_.passesInFlight() > 0) completeOldestPass();
    });
}

Progress PassLoop::step() {
    advance();
    Progress progress = scheduler_.takeProgress();
    // Whatever there is to report comes first, since the caller may release a sequence on seeing it.
    if (progress.tokens.empty() && progress.completions.empty()) scheduler_.requireProgress();
    return progress;
}

std::vector<float> PassLoop::score(std::span<const std::int32_t> ids) {
    std::vector<float> logProbs;
    forEachChunk("the text", ids, engine_.plan().score.rows, [&](const Span& span) {
        const auto later = ids.subspan(span.first + 1);
        if (later.empty()) return;
        const std::vector<float> chunk = engine_.score(span, later.first(std::min(span.rows(), std::ssize(later))));
        logProbs.insert(logProbs.end(), chunk.begin(), chunk.end());
    });
    return logProbs;
}

GeneratorProfile PassLoop::profile(std::span<const std::int32_t> prompt) {
    const auto run = [this](const Span& span) {
        engine_.enqueue({&span, 1});
        engine_.collect();
    };
    GeneratorProfile profile;
    forEachChunk("the prompt", prompt, engine_.plan().limits.chunk, [&](Span span) {
        span.samples = span.text.size() == prompt.size();
        run(span);
        if (!span.samples) return;
        profile = {span.rows(), engine_.profileLastPass()};
        span.first = std::ssize(prompt) - 1;
        run(span);
        profile.step = engine_.profileLastPass();
    });
    return profile;
}

void PassLoop::warmUp() {
    if (scheduler_.hasSequences()) {
        throw std::logic_error("a warm-up clears the cache, so no sequence may be waiting, running or kept");
    }
    scheduler_.restart();
    engine_.warmUp();
}

}  // namespace keel
