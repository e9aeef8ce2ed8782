module;

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "Common/Require.h"

module Keel.Models;

import :DecoderPlan;
import :ModelDrafter;
import :PassLoop;
import :Scheduler;
import :Speculator;

namespace keel {
namespace {

/// Before anything is known of a sequence.
constexpr double usualOdds = 2;
/// In steps of the larger model: a small one spends more of its time on launches than on reading weights.
constexpr double leastCostPerToken = 0.05;
/// That one sequence can gain. Each may always read so many, or it would never catch up.
constexpr std::int64_t mostTokensOfAPass = 16;

/// The draft model is a generator of its own, which keeps a sequence for each that it guesses for and continues it.
/// It draws with the request's seed, so where the two models nearly agree they draw the same token.
class ModelDrafter final : public Drafter {
public:
    ModelDrafter(IExecutionContext& context, DraftPlan draft, const Weights& weights, Buffer block,
                 std::int64_t vocabulary, double costPerToken)
        : block_(std::move(block)),
          loop_(context, draft.model.config(), std::move(draft.plan), weights, draft.options, nullptr),
          vocabulary_(vocabulary),
          costPerToken_(costPerToken) {}

    double costPerToken() const noexcept override { return costPerToken_; }

    std::vector<double> odds(const Guess& guess) const override {
        const std::int64_t room = loop_.engine().plan().limits.context - std::ssize(guess.text);
        std::vector<double> each(std::clamp<std::int64_t>(room, 0, guess.length), usualOdds);
        return each;
    }

    void draft(std::span<Guess> guesses) override try { run(guesses); } catch (const CacheFull&) {
        // The larger model's sequences can share more than these do. Guessing is optional, so this round has none.
        while (!kept_.empty()) forget(kept_.begin()->first);
    }

    void forget(SequenceId sequence) override {
        const auto entry = kept_.extract(sequence);
        if (entry.empty()) return;
        loop_.scheduler().release(entry.mapped().sequence);
        loop_.scheduler().takeProgress();
    }

    void warmUp() override { loop_.warmUp(); }

private:
    struct Kept {
        SequenceId sequence{};
        std::int64_t tokens = 0;  ///< Of the text, that it has read.
    };

    // Every stream waits for a round, so a long text is read over several, a chunk in each.
    void run(std::span<Guess> guesses) {
        std::map<SequenceId, Guess*> open;
        std::int64_t budget = loop_.engine().plan().limits.chunk;
        for (Guess& guess : guesses) {
            if (guess.length == 0) continue;
            const auto kept = kept_.find(guess.sequence);
            const std::int64_t read = kept != kept_.end() ? kept->second.tokens : 0;
            const std::int64_t tokens = std::min(std::ssize(guess.text), read + std::max(budget, mostTokensOfAPass));
            budget -= tokens - read;
            if (tokens < std::ssize(guess.text)) guess.length = 0;
            open.emplace(submit(guess, guess.text.first(tokens)), &guess);
        }
        while (!loop_.scheduler().isIdle()) {
            for (Completion& completion : loop_.step().completions) {
                std::vector<std::int32_t>& ids = completion.ids;
                ids.erase(std::ranges::find_if(ids, [this](std::int32_t id) { return id >= vocabulary_; }), ids.end());
                open.at(completion.sequence)->tokens = std::move(ids);
            }
        }
    }

    SequenceId submit(const Guess& guess, std::span<const std::int32_t> text) {
        const auto kept = kept_.find(guess.sequence);
        const SequenceId id = loop_.scheduler().submit(
            {.prompt = {text.begin(), text.end()},
             .maxTokens = guess.length,
             .sampling = guess.request->sampling,
             .stopIds = std::vector<std::int32_t>{},
             .keep = true,
             .continues = kept != kept_.end() ? std::optional{kept->second.sequence} : std::nullopt,
             .scope = guess.request->scope});
        kept_[guess.sequence] = {id, std::ssize(text)};
        return id;
    }

    Buffer block_;
    PassLoop loop_;
    std::int64_t vocabulary_;  ///< The larger model's.
    double costPerToken_;
    std::map<SequenceId, Kept> kept_;  ///< By the larger model's sequence.
};

}  // namespace

DraftModel::DraftModel(const ModelFiles& files, const std::vector<ModelFamily>& families)
    : config_(std::make_shared<const ModelConfig>(ModelConfig::read(files, families))), files_(files) {}

DraftModel::DraftModel(const ModelConfig& model, Weights weights)
    : config_(std::make_shared<const ModelConfig>(model)), weights_(std::move(weights)) {}

Weights DraftModel::weights() const {
    return files_ ? Weights{SafeTensors{files_->base()}} : weights_;
}

DraftPlan DraftPlan::make(const DeviceSpec& target, const GeneratorOptions& options) {
    const DraftModel& draft = options.draft.value();
    // Guesses change no result, so a draft that is stored quantized need never be expanded.
    const bool staysStored = !draft.config().storedQuantization().empty() && options.type != DType::F32;
    const GeneratorOptions most =
        Generator::resolve(target, draft.config(),
                           {.type = options.type,
                            .context = std::min(options.context.value(), draft.config().contextLimit),
                            .sequences = std::min(options.sequences, Speculator::mostSequences(target)),
                            .chunk = options.chunk,
                            .replay = options.replay,
                            .quantization = staysStored ? Quantization::Stored : options.quantization,
                            .cacheQuantization = options.cacheQuantization,
                            .sharePrefixes = options.sharePrefixes});
    GeneratorOptions own = most;
    own.cacheTokens = std::min(most.cacheTokens, options.cacheTokens);
    if (options.snapshots) own.snapshots = std::min(most.snapshots, options.snapshots);
    const std::int64_t guessed =
        std::min(std::int64_t{own.sequences} * options.speculativeTokens.value(), Speculator::mostRows(target));
    DeviceSpec alone = target;
    alone.rank = {};
    return {draft, own, DecoderPlan::make(alone, draft.config(), own, guessed)};
}

Footprint DraftPlan::addTo(const Footprint& generator) const noexcept {
    Footprint own = plan.footprint;
    own.activations += std::exchange(own.scratch, 0);
    return combine(generator, own);
}

std::unique_ptr<Drafter> makeModelDrafter(IExecutionContext& context, DraftPlan draft, const ModelConfig& model,
                                          const Footprint& generator, std::span<std::byte>& memory) {
    const Weights weights = draft.model.weights();
    const WeightsView& view = weights;
    const Footprint& own = draft.plan.footprint;
    const std::size_t bytes = own.networkBytes() - (view.source() != nullptr || view.isRandom() ? 0 : own.weights);
    Buffer block;
    if (memory.data() == nullptr) {
        block = context.allocate(bytes);
        draft.options.memory = {block.data(), bytes};
    } else {
        require(memory.size() >= bytes, "the draft model alone needs {} bytes of the caller's memory, which has {}",
                bytes, memory.size());
        const std::size_t rest = (memory.size() - bytes) / bufferAlignment * bufferAlignment;
        draft.options.memory = memory.subspan(rest);
        memory = memory.first(rest);
    }
    const double cost = leastCostPerToken + static_cast<double>(own.weights) / static_cast<double>(generator.weights);
    return std::make_unique<ModelDrafter>(context, std::move(draft), weights, std::move(block), model.vocabulary, cost);
}

}  // namespace keel
