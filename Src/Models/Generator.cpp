module;

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <functional>
#include <limits>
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
#include "Compute/Arithmetic.h"
#include "Models/Scoring.h"

module Keel.Models;

import Keel.Operations;
import Keel.Ranks;
import :DecoderPlan;
import :Engine;
import :Followers;
import :ModelDrafter;
import :PassLoop;
import :Relay;
import :Scheduler;
import :Span;
import :Speculator;
import :Steerer;

namespace keel {
namespace {

constexpr std::int64_t usualContext = 4096;
constexpr int mostSequences = 4096;
constexpr int usualDraftTokens = 7;
constexpr int mostSpeculativeTokens = 15;
constexpr int mostRanksTried = 64;
constexpr int mostSnapshots = 16384;
/// Beyond one for each sequence. They are enough for a system prompt, a long text and a few turns of a chat.
constexpr int usualSnapshots = 8;
constexpr std::size_t longestScope = 1024;
constexpr std::int64_t mostCacheTokens = std::int64_t{std::numeric_limits<std::int32_t>::max()} * cachePageTokens;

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

/// Vocabularies are padded to different sizes, but a tokenizer of another size is another tokenizer.
void requireSuitableDraft(const ModelConfig& model, const ModelConfig& draft) {
    require(draft.isDecoder(), "expected a draft model that generates text, found a {} model, which is an encoder",
            draft.modelType);
    require(std::abs(draft.vocabulary - model.vocabulary) <= model.vocabulary / 100,
            "a draft model needs the model's tokenizer, but their vocabularies have {} and {} tokens", draft.vocabulary,
            model.vocabulary);
}

/// A model's plan, and on the first rank that of any draft model.
struct Plans {
    Plans(const DeviceSpec& target, const ModelConfig& model, const GeneratorOptions& given)
        : options(Generator::resolve(target, model, given)),
          own(DecoderPlan::make(target, model, options)),
          draft(options.draft && target.rank.isFirst() ? std::optional{DraftPlan::make(target, options)}
                                                       : std::nullopt) {}

    Footprint footprint() const noexcept { return draft ? draft->addTo(own.footprint) : own.footprint; }

    GeneratorOptions options;
    DecoderPlan own;
    std::optional<DraftPlan> draft;
};

/// Whether `fits(footprint, target)` for each rank of the target's group. Their shares may differ.
template <class Fits>
bool fitsEveryRank(DeviceSpec target, const ModelConfig& model, const GeneratorOptions& options, const Fits& fits) {
    for (target.rank.index = 0; target.rank.index < target.rank.count; ++target.rank.index) {
        if (!fits(Generator::footprint(target, model, options), target)) return false;
    }
    return true;
}

/// A draft model takes its share of the caller's memory out of the options.
std::unique_ptr<Speculator> makeSpeculator(IExecutionContext& context, const ModelConfig& model, Plans& plans) {
    const int tokens = plans.options.speculativeTokens.value();
    if (tokens == 0) return nullptr;
    auto drafter = plans.draft ? makeModelDrafter(context, std::move(*plans.draft), model, plans.own.footprint,
                                                  plans.options.memory)
                               : makeNGramDrafter();
    return std::make_unique<Speculator>(std::move(drafter), tokens, context.getSpec());
}

}  // namespace

struct Generator::State {
    State(IExecutionContext& context, const ModelConfig& config, const WeightsView& weights, Plans plans)
        : model(config),
          footprint(plans.footprint()),
          speculator(makeSpeculator(context, model, plans)),
          loop(context, model, std::move(plans.own), weights, plans.options, speculator.get()) {}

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
    Plans plans{context.getSpec(), model, options};
    if (rank.isAlone()) {
        state_ = std::make_unique<State>(context, model, weights, std::move(plans));
        state_->rankMemory = {{context.getDeviceId(), footprint().total(), context.getMemoryUse().deviceBytes}};
        return;
    }
    auto followers = std::make_unique<Followers>(context, model, weights, plans.options, plans.own);
    abortIfThrows(followers->communicator(), [&] {
        plans.options.onProgress = whileGroupIsWhole(followers->communicator(), options.onProgress);
        state_ = std::make_unique<State>(context, model, weights, std::move(plans));
        state_->rankMemory = followers->awaitLoads(footprint());
    });
    state_->followers = std::move(followers);
}

Generator::Generator(Generator&&) noexcept = default;
Generator& Generator::operator=(Generator&&) noexcept = default;
Generator::~Generator() = default;

GeneratorOptions Generator::resolve(const DeviceSpec& target, const ModelConfig& model, GeneratorOptions options) {
    require(model.isDecoder(), "expected a model that generates text, found a {} model, which is an encoder",
            model.modelType);
    const std::int64_t context = options.context.value_or(std::min(model.contextLimit, usualContext));
    const std::int64_t chunk = options.chunk.value_or(target.type == DeviceType::Cpu ? 256 : 2048);
    require(context > 0 && context <= model.contextLimit,
            "expected a context from 1 to the model's limit of {}, found {}", model.contextLimit, context);
    require(options.sequences > 0 && options.sequences <= mostSequences, "expected 1 to {} sequences, found {}",
            mostSequences, options.sequences);
    require(chunk > 0, "expected a chunk of one token or more, found {}", chunk);
    const std::int64_t cache = options.cacheTokens.value_or(options.sequences * roundUp(context, cachePageTokens));
    require(cache > 0 && cache <= mostCacheTokens, "expected a cache of 1 to {} tokens, found {}", mostCacheTokens,
            cache);
    const int guesses = options.speculativeTokens.value_or(options.draft ? usualDraftTokens : 0);
    require(guesses >= (options.draft ? 1 : 0) && guesses <= mostSpeculativeTokens,
            "expected {} to {} speculative tokens, found {}", options.draft ? "a draft model to guess 1" : "0",
            mostSpeculativeTokens, guesses);
    if (!options.snapshots && model.spec().decoder.value().isRecurrent)
        options.snapshots = options.sequences + usualSnapshots;
    const int snapshots = options.snapshots.value_or(0);
    require(snapshots >= 0 && snapshots <= mostSnapshots, "expected 0 to {} snapshots, found {}", mostSnapshots,
            snapshots);
    if (options.draft) requireSuitableDraft(model, options.draft->config());
    require(options.cacheQuantization == Quantization::None || options.cacheQuantization == Quantization::Fp8,
            "a KV cache can be quantized only to FP8, not to {}", toString(options.cacheQuantization));
    options.quantization = detail::resolveQuantization(model, options.type, options.quantization);
    const bool hasQuantizedWeights = options.quantization != Quantization::None;
    options.type = detail::resolveType(model, options.type,
                                       hasQuantizedWeights ? options.quantization : options.cacheQuantization);
    options.speculativeTokens = guesses;
    options.context = context;
    options.cacheTokens = roundUp(cache, cachePageTokens);
    options.chunk = std::min(chunk, context * options.sequences);
    return options;
}

Footprint Generator::footprint(const DeviceSpec& target, const ModelConfig& model, const GeneratorOptions& options) {
    return Plans{target, model, options}.footprint();
}

std::optional<std::int64_t> Generator::longestContext(const DeviceSpec& target, const ModelConfig& model,
                                                      std::size_t budgetBytes, GeneratorOptions options) {
    resolve(target, model, {});  // An encoder has no context to search for.
    const auto isInBudget = [&](const Footprint& bytes, const DeviceSpec&) { return bytes.peak() <= budgetBytes; };
    std::int64_t fits = 0;
    for (std::int64_t fails = model.contextLimit + 1; fails - fits > 1;) {
        const std::int64_t middle = (fits + fails) / 2;
        options.context = middle;
        (fitsEveryRank(target, model, options, isInBudget) ? fits : fails) = middle;
    }
    return fits > 0 ? std::optional{fits} : std::nullopt;
}

std::optional<int> Generator::fewestRanks(const DeviceSpec& card, const ModelConfig& model,
                                          const GeneratorOptions& options) {
    DeviceSpec target = card;
    for (target.rank = {}; target.rank.count <= mostRanksTried; ++target.rank.count) {
        if (fitsEveryRank(target, model, options, std::mem_fn(&Footprint::fits))) return target.rank.count;
    }
    return std::nullopt;
}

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
