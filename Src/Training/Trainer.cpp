module;

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <exception>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "Common/Require.h"
#include "Compute/SplitMix.h"
#include "Formats/Support/JsonFile.h"
#include "Kernels/Optimizer/Optimizer.h"

module Keel.Training;

import Keel.Formats;
import Keel.Operations;
import Keel.Ranks;
import :Agreement;
import :CheckpointFile;
import :SelectedTensors;
import :Shares;
import :StartingWeights;
import :TrainingPlan;

namespace keel {
namespace {

namespace fs = std::filesystem;
using Kind = StoredWeight::Kind;
using kernels::StepOutcome;

std::string nameOf(const Optimizer& optimizer) {
    if (optimizer.algorithm == Algorithm::AdamW) return "AdamW";
    return optimizer.momentum != 0 ? "SGD with momentum" : "SGD";
}

std::string savedNameOf(const std::string& state) {
    return "keel.state." + state;
}

/// The file that they are in, or an index and its shards. None if they are elsewhere.
std::vector<fs::path> filesOf(const WeightSource& weights) {
    std::error_code ignored;
    const fs::path origin = fs::absolute(weights.origin(), ignored);
    if (!is_regular_file(origin, ignored)) return {};
    std::set files{origin};
    if (origin.extension() == ".json") {
        const JsonValue shards = formats::readJson(origin).optional("weight_map");
        if (shards.isObject()) {
            for (const auto& [name, shard] : shards.members()) files.insert(origin.parent_path() / shard.text());
        }
    }
    return {files.begin(), files.end()};
}

/// Before anything is allocated.
void requireResumable(const CheckpointContents& checkpoint, const TrainingPlan& plan, const RunIdentity& run,
                      const StartingWeights& start) {
    checkpoint.requireOptimizerAndSeedOf(run);
    std::vector<std::string> weights;
    for (const Kind kind : {Kind::Trained, Kind::Moment}) {
        for (const auto& [name, weight] : plan.stored) {
            if (weight.kind == kind) weights.push_back(name);
        }
    }
    std::vector<std::string> all = weights;
    for (const std::string& state : plan.states) all.push_back(savedNameOf(state));
    checkpoint.requireTensorsOf(all);
    for (const std::string& name : weights) checkpoint.requireShape(name, plan.stored.at(name).shape);
    constexpr std::size_t summedByVersion1 = 4096;
    std::uint64_t frozen = run.frozenWeights;
    if (checkpoint.version == 1) frozen = start.checksumOfFrozen(summedByVersion1);
    if (checkpoint.version == 2 && run.sumsStoredForm) frozen = start.checksumOfFrozen();
    if (checkpoint.run.frozenWeights != frozen) {
        checkpoint.fail("is a checkpoint of another model: the weights that it left frozen are not this run's");
    }
}

}  // namespace

struct Trainer::State {
    State(IExecutionContext& context, TrainingPlan planned, const WeightSource& weights, RunIdentity identity,
          const TrainerOptions& options)
        : plan(std::move(planned)),
          optimizer(options.optimizer),
          run(std::move(identity)),
          firstFiles(filesOf(weights)),
          outcomes(context.allocate(keptResults * sizeof(StepOutcome), MemoryKind::Pinned)),
          network(context, plan.plan, *withShares(weights, plan), options.network) {
        for (std::unique_ptr<Fence>& fence : arrived) fence = context.makeFence();
    }

    void resume(const CheckpointContents& checkpoint) {
        for (const std::string& state : plan.states) {
            const std::string name = savedNameOf(state);
            const TensorView memory = network.view(state);
            checkpoint.requireShape(name, memory.shape);
            if (checkpoint.file.describe(name).type != memory.type) {
                checkpoint.fail(formatted("is a checkpoint of another model: its '{}' has another type", name));
            }
            network.context().upload(memory.data, memory.bytes(), [&](std::size_t offset, std::span<std::byte> piece) {
                checkpoint.file.read(name, offset, piece);
            });
        }
        network.context().synchronize();
        steps = firstStep = checkpoint.steps;
    }

    void runMicroBatch(double learningRate) {
        const std::array settings{kernels::StepSettings{learningRate, microBatches}};
        network.write(settingsName, settings);
        // Ranks that take a step's micro-batches in turn drop what a lone rank would.
        const Rank rank = network.context().getSpec().rank;
        const std::int64_t turn = microBatches * rank.count + rank.index;
        network.write(dropoutSeedName, std::array{splitMix(splitMix(run.seed, steps), turn)});
        network.run();
        latestGraph = 0;
    }

    /// The stored weights that are of a kind from `least` to `most`.
    std::unique_ptr<SelectedTensors> select(Kind least, Kind most) const {
        auto tensors = std::make_unique<SelectedTensors>(network.context(), gatherShares(network, plan));
        for (const auto& [name, weight] : plan.stored) {
            if (weight.kind >= least && weight.kind <= most) tensors->addWeight(name);
        }
        return tensors;
    }

    void requireReplaceable(const fs::path& path) const {
        std::error_code ignored;
        const auto isPath = [&](const fs::path& file) { return equivalent(path, file, ignored); };
        require(std::ranges::none_of(firstFiles, isPath), "{} has weights that this run began with; save elsewhere",
                path.string());
    }

    std::byte* outcomeOf(std::int64_t step) const { return outcomes.data() + step % keptResults * sizeof(StepOutcome); }

    TrainingPlan plan;
    Optimizer optimizer;
    RunIdentity run;
    std::vector<fs::path> firstFiles;  ///< Of the weights that it began with.
    Buffer outcomes;                   ///< A ring. It must outlast the network, whose end waits for the copies to it.
    std::array<std::unique_ptr<Fence>, keptResults> arrived;
    Network network;

    std::int64_t firstStep = 0;
    std::int64_t steps = 0;
    std::int64_t microBatches = 0;  ///< Of the step under way.
    std::size_t latestGraph = 0;
};

TrainingFootprint Trainer::footprint(const DeviceSpec& target, const LossBuilder& loss, const TrainerOptions& options) {
    return planTraining(target, loss, options).footprint;
}

Trainer::Trainer(IExecutionContext& context, const LossBuilder& loss, const WeightsView& weights,
                 const TrainerOptions& options, const std::optional<TrainingCheckpoint>& resumed) try {
    const TrainingPlan plan = planTraining(context.getSpec(), loss, options);
    const CheckpointContents* const checkpoint = resumed ? resumed->contents_.get() : nullptr;
    const StartingWeights start{plan.stored, weights, checkpoint != nullptr ? &checkpoint->file : nullptr, options};
    const WeightSource* const storedForm = options.storedForm;
    const RunIdentity run{nameOf(options.optimizer), options.seed,
                          storedForm != nullptr ? checksumOfAll(*storedForm) : start.checksumOfFrozen(),
                          storedForm != nullptr};
    if (checkpoint != nullptr) requireResumable(*checkpoint, plan, run, start);
    agreeOnTraining(context, plan, options, run, start, checkpoint != nullptr ? checkpoint->steps : 0);
    state_ = std::make_unique<State>(context, plan, start, run, options);
    if (checkpoint != nullptr) state_->resume(*checkpoint);
    if (!context.getSpec().rank.isAlone()) communicatorOf(context).exchange({});  // All have loaded, or none has.
} catch (const std::exception& error) {
    if (!context.getSpec().rank.isAlone()) communicatorOf(context).abort(error.what());
}

Trainer::Trainer(Trainer&&) noexcept = default;
Trainer& Trainer::operator=(Trainer&&) noexcept = default;
Trainer::~Trainer() = default;

IExecutionContext& Trainer::context() const noexcept {
    return state_->network.context();
}

const TrainingFootprint& Trainer::footprint() const noexcept {
    return state_->plan.footprint;
}

std::int64_t Trainer::steps() const noexcept {
    return state_->steps;
}

Network& Trainer::network() const noexcept {
    return state_->network;
}

std::size_t Trainer::latestGraph() const noexcept {
    return state_->latestGraph;
}

TensorView Trainer::view(std::string_view name) const {
    return network().view(name, latestGraph());
}

std::vector<TensorView> Trainer::views(std::string_view name) const {
    std::vector<TensorView> found;
    for (const std::optional<std::size_t> graph : {std::optional<std::size_t>{0}, state_->plan.validationGraph}) {
        try {
            if (graph) found.push_back(network().view(name, *graph));
        } catch (const std::invalid_argument&) {  // NOLINT(bugprone-empty-catch): the other graph may have it.
        }
    }
    require(!found.empty(), "the trainer has no tensor named '{}'", name);
    return found;
}

void Trainer::write(std::string_view name, const TensorView& memory) {
    const auto claim = detail::internalsOf(context()).use.claim();
    const std::vector<TensorView> inputs = views(name);
    const auto fits = [&](const TensorView& input) { return input.type == memory.type && input.shape == memory.shape; };
    require(std::ranges::any_of(inputs, fits), "cannot write {} {} to '{}': it is {} {}", toString(memory.type),
            toString(memory.shape), name, toString(inputs.front().type), toString(inputs.front().shape));
    context().copy(inputs.front().data, memory.data, memory.bytes());
}

void Trainer::accumulate() {
    require(state_->plan.updateGraph.has_value(),
            "this trainer takes one micro-batch a step: set `accumulates` for more");
    const auto claim = detail::internalsOf(context()).use.claim();
    state_->runMicroBatch(0);
    ++state_->microBatches;
}

std::int64_t Trainer::step(std::optional<double> learningRate) {
    State& state = *state_;
    const auto claim = detail::internalsOf(context()).use.claim();
    const double rate = learningRate.value_or(state.optimizer.learningRateAt(state.steps));
    require(rate >= 0 && std::isfinite(rate), "the learning rate is {}; expected a finite number from 0 up", rate);
    state.runMicroBatch(rate);
    if (state.plan.updateGraph) network().run(*state.plan.updateGraph);
    state.microBatches = 0;
    const std::int64_t step = state.steps++;

    const TensorView outcome = network().view(outcomeName, state.plan.updateGraph.value_or(0));
    context().copy(state.outcomeOf(step), outcome.data, outcome.bytes());
    state.arrived[step % keptResults]->place();
    return step;
}

StepResult Trainer::result(std::int64_t step) {
    const auto claim = detail::internalsOf(context()).use.claim();
    require(step >= state_->firstStep && step < steps(), "this trainer has not taken step {}", step);
    require(step >= steps() - keptResults, "the result of step {} is gone: only the latest {} are kept", step,
            keptResults);
    state_->arrived[step % keptResults]->wait();
    if (const detail::Membership* const group = detail::internalsOf(context()).membership()) group->requireWholeGroup();
    StepOutcome outcome;
    std::memcpy(&outcome, state_->outcomeOf(step), sizeof outcome);
    return {outcome.loss, outcome.gradientNorm, outcome.learningRate, outcome.skipped};
}

float Trainer::validate() {
    const std::optional<std::size_t> graph = state_->plan.validationGraph;
    if (!graph) refuse("this trainer has no validation graph: set `validates` for one");
    network().run(*graph);
    state_->latestGraph = *graph;
    return read<float>(validationLossName).front();
}

std::unique_ptr<WeightSource> Trainer::storedWeights() const {
    return state_->select(Kind::Frozen, Kind::Trained);
}

std::unique_ptr<WeightSource> Trainer::trainedWeights() const {
    return state_->select(Kind::Trained, Kind::Trained);
}

void Trainer::saveWeights(const fs::path& path, bool trainedOnly) const {
    detail::readOnFirstRank(context(), trainedOnly ? *trainedWeights() : *storedWeights(),
                            [&](const WeightSource& weights) {
                                state_->requireReplaceable(path);
                                SafeTensors::write(path, weights);
                            });
}

void Trainer::save(const fs::path& path, std::string_view notes) const {
    const auto claim = detail::internalsOf(context()).use.claim();
    require(state_->microBatches == 0, "a checkpoint is saved between steps, and this one has had {} micro-batches",
            state_->microBatches);
    const std::unique_ptr<SelectedTensors> tensors = state_->select(Kind::Trained, Kind::Moment);
    for (const std::string& state : state_->plan.states) tensors->addState(savedNameOf(state), network().view(state));
    detail::readOnFirstRank(context(), *tensors, [&](const WeightSource& gathered) {
        state_->requireReplaceable(path);
        writeCheckpoint(path, gathered, state_->run, steps(), notes);
    });
}

}  // namespace keel
