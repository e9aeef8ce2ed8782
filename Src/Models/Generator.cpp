module;

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "Common/BadAllocGuard.h"
#include "Common/Require.h"
#include "Models/Scoring.h"

module Keel.Models;

import Keel.Operations;
import Keel.Ranks;
import :DecoderPlan;
import :Engine;
import :Followers;
import :GeneratorPlan;
import :ModelDrafter;
import :PassLoop;
import :Relay;
import :Scheduler;
import :Span;
import :Speculator;
import :Steerer;

namespace keel {
namespace {

constexpr std::size_t longestScope = 1024;

using Claim = detail::ExclusiveUse::Claim;

/// One call's requests on their way through the scheduler, beside any that were submitted.
class Batch {
public:
    Batch(PassLoop& loop, const Claim& claim, std::span<const Request> requests)
        : loop_(loop), claim_(claim), requests_(requests) {}

    std::vector<Completion> run(const BatchCallback& onToken) && {
        try {
            for (const Request& request : requests_) {
                indexOf_.emplace(scheduler_.submit(request, &progress_), indexOf_.size());
            }
            while (ended_ < requests_.size()) {
                loop_.advance();
                deliver(onToken);
                if (ended_ < requests_.size()) scheduler_.requireProgress();
            }
        } catch (...) {
            claim_.requireAlive();
            // The caller never learns the names of new sequences, and so could not release them.
            for (const auto& [sequence, index] : indexOf_) {
                requests_[index].continues ? scheduler_.cancel(sequence) : scheduler_.release(sequence);
            }
            throw;
        }
        return std::move(completions_);
    }

private:
    void deliver(const BatchCallback& onToken) {
        for (const auto [sequence, id] : progress_.tokens) {
            const std::size_t index = indexOf_.at(sequence);
            if (declined_[index]) continue;  // A pass that checks drafts may have got further.
            ++delivered_[index];
            declined_[index] = onToken && !onToken(index, id);
            claim_.requireAlive();
            if (declined_[index]) scheduler_.cancel(sequence);
        }
        for (Completion& completion : progress_.completions) {
            const std::size_t index = indexOf_.at(completion.sequence);
            StopReason& reason = completion.stopReason;
            const bool endsAtStopToken = reason == StopReason::StopToken && completion.ids.size() == delivered_[index];
            if (declined_[index] && !endsAtStopToken) reason = StopReason::Callback;
            if (reason == StopReason::NotFinite) failNotFinite("logits");
            const auto undelivered = static_cast<std::int64_t>(completion.ids.size() - delivered_[index]);
            completion.acceptedTokens -= undelivered;
            completion.ids.resize(delivered_[index]);
            completion.logProbs.resize(std::min(completion.logProbs.size(), delivered_[index]));
            completions_[index] = std::move(completion);
            ++ended_;
        }
        progress_.tokens.clear();
        progress_.logProbs.clear();
        progress_.completions.clear();
    }

    PassLoop& loop_;
    Scheduler& scheduler_ = loop_.scheduler();
    const Claim& claim_;
    std::span<const Request> requests_;
    std::map<SequenceId, std::size_t> indexOf_;
    Progress progress_;
    std::vector<bool> declined_ = std::vector<bool>(requests_.size());
    std::vector<std::size_t> delivered_ = std::vector<std::size_t>(requests_.size());
    std::vector<Completion> completions_ = std::vector<Completion>(requests_.size());
    std::size_t ended_ = 0;
};

/// A draft model takes its share of the caller's memory out of the options.
std::unique_ptr<Speculator> makeSpeculator(IExecutionContext& context, const ModelConfig& model, GeneratorPlan& plan) {
    const int tokens = plan.options.speculativeTokens.value();
    if (tokens == 0) return nullptr;
    auto drafter =
        plan.draft ? makeModelDrafter(context, std::move(*plan.draft), model, plan.own.footprint, plan.options.memory)
                   : makeNGramDrafter();
    return std::make_unique<Speculator>(std::move(drafter), tokens, context.getSpec());
}

}  // namespace

struct Generator::State {
    State(IExecutionContext& context, const ModelConfig& config, const WeightsView& weights, GeneratorPlan plan)
        : model(config),
          footprint(plan.footprint()),
          speculator(makeSpeculator(context, model, plan)),
          loop(context, model, std::move(plan.own), weights, plan.options, speculator.get()) {}

    template <class Work>
    auto use(const Work& work) {
        return useWithClaim([&](PassLoop& claimed, const Claim&) { return work(claimed); });
    }

    template <class Work>
    auto useWithClaim(const Work& work) {
        const Claim claim{exclusiveUse};
        const Claim onContext{detail::internalsOf(loop.engine().network().context()).use};
        return badAllocGuard.run([&] { return work(loop, claim); });
    }

    void check(std::string_view what, std::span<const std::int32_t> ids) const {
        const std::int64_t context = loop.engine().plan().limits.context;
        require(std::ssize(ids) <= context, "{} has {} tokens, past the context of {} (the model allows up to {})",
                what, ids.size(), context, model.contextLimit);
        requireInVocabulary(what, ids, model.vocabulary);
    }

    void check(const Request& request) const {
        const auto& [temperature, topK, topP, seed, penalty, minP] = request.sampling;
        require(!request.prompt.empty(), "the prompt has no tokens");
        check("the prompt", request.prompt);
        require(request.maxTokens >= 0, "expected zero or more tokens to generate, found {}", request.maxTokens);
        require(temperature >= 0 && std::isfinite(temperature), "expected a temperature of zero or more, found {}",
                temperature);
        require(topK >= 0, "expected a top-k of zero or more, found {}", topK);
        require(topP > 0 && topP <= 1, "expected a top-p above 0 and up to 1, found {}", topP);
        require(minP >= 0 && minP <= 1, "expected a min-p from 0 to 1, found {}", minP);
        require(penalty > 0 && std::isfinite(penalty), "expected a repetition penalty above zero, found {}", penalty);
        require(request.scope.size() <= longestScope, "expected a scope of up to {} bytes, found {}", longestScope,
                request.scope.size());
        checkSteering(request, model.vocabulary);
    }

    ModelConfig model;
    Footprint footprint;
    std::unique_ptr<Speculator> speculator;
    PassLoop loop;
    std::vector<RankMemory> rankMemory;
    std::unique_ptr<Followers> followers;
    BadAllocGuard badAllocGuard{"a generator"};
    detail::ExclusiveUse exclusiveUse{"this generator"};
};

void GeneratorOptions::setWeights(std::string_view format) {
    detail::readWeightsName(format, type, quantization);
}

std::string_view toString(StopReason reason) noexcept {
    switch (reason) {
        case StopReason::StopToken: return "stopToken";
        case StopReason::MaxTokens: return "maxTokens";
        case StopReason::ContextFull: return "contextFull";
        case StopReason::Callback: return "callback";
        case StopReason::Cancelled: return "cancelled";
        case StopReason::NotFinite: return "notFinite";
        case StopReason::NothingAllowed: return "nothingAllowed";
        case StopReason::StopString: return "stopString";
    }
    return "unknown";
}

Generator::Generator(IExecutionContext& context, const ModelFiles& files, const GeneratorOptions& options,
                     const std::vector<ModelFamily>& families) {
    // First, since its errors say more about a wrong folder.
    const ModelConfig model = ModelConfig::read(files, families);
    *this = Generator{context, model, SafeTensors{files.base()}, options};
}

Generator::Generator(IExecutionContext& context, const ModelConfig& model, const WeightsView& weights,
                     const GeneratorOptions& options) {
    const Rank rank = context.getSpec().rank;
    require(rank.isFirst(), "the first rank of a group makes its generator, and rank {} must call Generator::follow",
            rank.index);
    GeneratorPlan plan{context.getSpec(), model, options};
    if (rank.isAlone()) {
        state_ = std::make_unique<State>(context, model, weights, std::move(plan));
        state_->rankMemory = {{context.getDeviceId(), footprint().total(), context.getMemoryUse().deviceBytes}};
        return;
    }
    auto followers = std::make_unique<Followers>(context, model, weights, plan.options, plan.own);
    abortIfThrows(followers->communicator(), [&] {
        plan.options.onProgress = whileGroupIsWhole(followers->communicator(), options.onProgress);
        state_ = std::make_unique<State>(context, model, weights, std::move(plan));
        state_->rankMemory = followers->awaitLoads(footprint());
    });
    state_->followers = std::move(followers);
}

Generator::Generator(Generator&&) noexcept = default;
Generator& Generator::operator=(Generator&&) noexcept = default;
Generator::~Generator() = default;

const ModelConfig& Generator::config() const noexcept {
    return state_->model;
}

std::int64_t Generator::contextTokens() const noexcept {
    return state_->loop.engine().plan().limits.context;
}

int Generator::sequences() const noexcept {
    return state_->loop.engine().plan().limits.sequences;
}

std::int64_t Generator::cacheTokens() const noexcept {
    return state_->loop.engine().plan().cache.front().pages * cachePageTokens;
}

const Footprint& Generator::footprint() const noexcept {
    return state_->footprint;
}

const std::vector<RankMemory>& Generator::rankMemory() const noexcept {
    return state_->rankMemory;
}

Weights Generator::weights() const noexcept {
    return state_->loop.engine().network().weights();
}

void Generator::warmUp() {
    state_->use([this](PassLoop& loop) {
        loop.warmUp();
        if (state_->speculator) state_->speculator->drafter().warmUp();
    });
    generate({.prompt = {0}, .maxTokens = 3, .stopIds = std::vector<std::int32_t>{}});  // The host's side, too.
}

GeneratorProfile Generator::profile(std::span<const std::int32_t> prompt) {
    state_->check({{prompt.begin(), prompt.end()}});
    return state_->use([&](PassLoop& loop) { return loop.profile(prompt); });
}

Completion Generator::generate(const Request& request, const TokenCallback& onToken) {
    return generateAll({&request, 1}, [&](std::size_t, std::int32_t id) { return !onToken || onToken(id); }).front();
}

std::vector<Completion> Generator::generateAll(std::span<const Request> requests, const BatchCallback& onToken) {
    for (const Request& request : requests) state_->check(request);
    return state_->useWithClaim(
        [&](PassLoop& loop, const Claim& claim) { return Batch{loop, claim, requests}.run(onToken); });
}

void Generator::check(const Request& request) const {
    state_->check(request);
    state_->loop.scheduler().lengthOf(request);
}

SequenceId Generator::submit(const Request& request) {
    state_->check(request);
    return state_->use([&](PassLoop& loop) { return loop.scheduler().submit(request); });
}

Progress Generator::step() {
    return state_->use([](PassLoop& loop) { return loop.step(); });
}

bool Generator::isIdle() const noexcept {
    return state_->loop.scheduler().isIdle();
}

void Generator::cancel(SequenceId sequence) {
    state_->use([&](PassLoop& loop) { loop.scheduler().cancel(sequence); });
}

void Generator::release(SequenceId sequence) {
    state_->use([&](PassLoop& loop) { loop.scheduler().release(sequence); });
}

std::vector<float> Generator::score(std::span<const std::int32_t> ids, std::optional<std::int64_t> stride) {
    requireInVocabulary("the text", ids, config().vocabulary);
    std::vector<float> logProbs = state_->use([&](PassLoop& loop) {
        return scoreInWindows(ids, contextTokens(), stride, [&](auto window) { return loop.score(window); });
    });
    if (std::ranges::any_of(logProbs, [](float logProb) { return std::isnan(logProb); })) failNotFinite("logits");
    return logProbs;
}

}  // namespace keel
