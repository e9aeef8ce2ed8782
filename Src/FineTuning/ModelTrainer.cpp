module;

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Require.h"
#include "Compute/Arithmetic.h"

module Keel.FineTuning;

import Keel.Compute;
import Keel.Graph;
import Keel.Models;
import Keel.Training;
import :ModelLoss;

namespace keel {
namespace {

/// A checkpoint under the graph's names, less any head that is to start afresh.
class WeightsToLoad final : public WeightSource {
public:
    WeightsToLoad(const ModelLoss& loss, const WeightSource& stored)
        : loss_(loss), renamed_(detail::openCheckpoint(loss.model(), loss.names(), loss.outline(), stored)) {}

    std::string origin() const override { return renamed_->origin(); }
    std::vector<std::string> names() const override {
        std::vector<std::string> names = renamed_->names();
        std::erase_if(names, [&](const std::string& name) { return loss_.isRedrawn(name); });
        return names;
    }
    bool contains(std::string_view name) const override { return renamed_->contains(name) && !loss_.isRedrawn(name); }
    StoredTensor describe(std::string_view name) const override { return renamed_->describe(name); }
    void read(std::string_view name, std::size_t offset, std::span<std::byte> bytes) const override {
        renamed_->read(name, offset, bytes);
    }
    bool allowsParallelReads() const noexcept override { return renamed_->allowsParallelReads(); }

private:
    const ModelLoss& loss_;
    std::unique_ptr<const detail::RenamedWeights> renamed_;
};

Trainer trainerOf(IExecutionContext& context, const ModelLoss& loss, const WeightsView& weights,
                  const std::optional<TrainingCheckpoint>& resumed) {
    TrainerOptions options = loss.trainerOptions();
    if (weights.source() == nullptr) return {context, loss, weights, options, resumed};
    if (!loss.model().storedQuantization().empty()) options.storedForm = weights.source();
    return {context, loss, WeightsToLoad{loss, *weights.source()}, options, resumed};
}

/// Examples that have been checked, and shared out among passes.
struct Passes {
    Passes(const ModelLoss& loss, std::span<const Example> examples) {
        require(!examples.empty(), "expected one example or more");
        const ModelTrainerOptions& options = loss.options();
        std::int64_t rowsLeft = 0;
        for (std::size_t index = 0; index < examples.size(); ++index) {
            try {
                loss.check(examples[index]);
            } catch (const std::invalid_argument& error) {
                refuse("the example at index {}: {}", index, error.what());
            }
            terms += termsOf(examples[index], loss.model());
            const std::int64_t rows = rowsOf(examples[index], loss.model());
            if (rows > rowsLeft || std::ssize(each.back()) == options.examples) {
                each.push_back(examples.subspan(index, 0));
                rowsLeft = options.chunk.value();
            }
            each.back() = {each.back().data(), each.back().size() + 1};
            rowsLeft -= rows;
        }
    }

    /// All ranks run as many, so a rank's last may be empty.
    std::vector<std::span<const Example>> of(Rank rank) const {
        std::vector<std::span<const Example>> own(ceilDiv(std::ssize(each), rank.count));
        for (std::size_t pass = rank.index; pass < each.size(); pass += rank.count) own[pass / rank.count] = each[pass];
        return own;
    }

    std::vector<std::span<const Example>> each;
    std::int64_t terms = 0;
};

}  // namespace

struct ModelTrainer::State {
    State(IExecutionContext& context, const ModelConfig& model, const WeightsView& weights,
          const ModelTrainerOptions& options, const std::optional<TrainingCheckpoint>& resumed)
        : loss(context.getSpec(), model, resolve(context.getSpec(), model, options)),
          trainer(trainerOf(context, loss, weights, resumed)) {}

    ModelLoss loss;
    Trainer trainer;
    detail::ExclusiveUse exclusiveUse{"this trainer"};
};

ModelTrainer::ModelTrainer(IExecutionContext& context, const ModelConfig& model, const WeightsView& weights,
                           const ModelTrainerOptions& options, const std::optional<TrainingCheckpoint>& resumed)
    : state_(std::make_unique<State>(context, model, weights, options, resumed)) {}

ModelTrainer::ModelTrainer(ModelTrainer&&) noexcept = default;
ModelTrainer& ModelTrainer::operator=(ModelTrainer&&) noexcept = default;
ModelTrainer::~ModelTrainer() = default;

const ModelTrainerOptions& ModelTrainer::options() const noexcept {
    return state_->loss.options();
}

Trainer& ModelTrainer::trainer() noexcept {
    return state_->trainer;
}

const Trainer& ModelTrainer::trainer() const noexcept {
    return state_->trainer;
}

std::int64_t ModelTrainer::step(std::span<const Example> examples) {
    auto& [loss, trainer, exclusiveUse] = *state_;
    const auto claim = exclusiveUse.claim();
    const Passes passes{loss, examples};
    require(std::ssize(passes.each) <= loss.options().passes,
            "the examples fill {} passes of {} tokens or {} examples, and a step has {}", passes.each.size(),
            loss.options().chunk.value(), loss.options().examples.value(), loss.options().passes);
    const std::vector<std::span<const Example>> own = passes.of(trainer.context().getSpec().rank);
    for (const std::span<const Example> pass : std::span{own}.first(own.size() - 1)) {
        loss.write(trainer, pass, passes.terms);
        trainer.accumulate();
    }
    loss.write(trainer, own.back(), passes.terms);
    return trainer.step();
}

float ModelTrainer::validate(std::span<const Example> examples) {
    auto& [loss, trainer, exclusiveUse] = *state_;
    const auto claim = exclusiveUse.claim();
    const Passes passes{loss, examples};
    double mean = 0;
    for (const std::span<const Example> pass : passes.of(trainer.context().getSpec().rank)) {
        loss.write(trainer, pass, passes.terms);
        mean += trainer.validate();
    }
    return static_cast<float>(mean);
}

}  // namespace keel
