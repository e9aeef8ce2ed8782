module;

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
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
#include <utility>
#include <vector>

#include "Common/Require.h"
#include "Compute/Arithmetic.h"
#include "FineTuning/BlowUp.h"
#include "FineTuning/ExampleOrder.h"
#include "FineTuning/OutputFolder.h"
#include "Formats/Support/File.h"
#include "Formats/Support/Text.h"

module Keel.FineTuning;

import Keel.Compute;
import Keel.Formats;
import Keel.Models;
import Keel.Ranks;
import Keel.Training;
import :ExampleStore;
import :ModelLoss;
import :Processes;
import :RunPlan;
import :TrainingLog;
import :TunedModel;

namespace keel {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

constexpr std::chrono::minutes usualTimeBetweenCheckpoints{10};
constexpr std::int64_t usualValidations = 10;
constexpr std::size_t mostSkippedInARow = 10;

bool isSkipped(const StepRecord& record) {
    return record.result.skipped;
}

[[noreturn]] void failDiverged(std::size_t steps) {
    throw std::runtime_error(formatted(
        "the loss or its gradient was not finite in the last {} steps; lower the learning rate, or check the weights",
        steps));
}

}  // namespace

struct FineTuner::State {
    State(IExecutionContext& own, const ModelFiles& files, const fs::path& folder, const FineTuningOptions& given,
          RunPlan planned)
        : context(own),
          options(given),
          plan(std::move(planned)),
          stored(files.base()),
          result(files.base(), stored, {context.getSpec(), plan.model, plan.summary.options}, plan.config,
                 options.chatTemplate),
          checkpointFile(tuning::OutputFolder::checkpointIn(folder)),
          log(load(files.base(), folder)) {
        if (std::ssize(log.records()) != trainers.front()->trainer().steps())
            formats::fail(checkpointFile, "is not that of a fine-tuning run");
        for (std::size_t step = 0; step < log.records().size(); ++step) order.next();
    }

    TrainingLog load(const fs::path& base, const fs::path& folder) {
        const std::string settings = settingsOf(plan, options, base, stored);
        processes.agree("the run's settings",
                        formatted("{}{} steps\nvalidating on the data {:016x} each {} steps\nsaving each {} steps\n",
                                  settings, plan.summary.steps, plan.validation.fingerprint,
                                  options.validateEvery.value_or(0), options.saveEvery.value_or(0)));
        if (processes.isFirst()) output.emplace(folder, base, options.resume);
        const bool isNew = output && !formats::isListed(output->settings());
        if (output && !isNew) requireSettings(output->settings(), settings);

        std::optional<TrainingCheckpoint> resumed;
        if (processes.ofFirst(output && formats::isListed(checkpointFile))) {
            resumed.emplace(checkpointFile);
            require(resumed->steps() <= plan.summary.steps, "the run has taken {} steps, so it cannot end after {}",
                    resumed->steps(), plan.summary.steps);
        } else if (output && formats::isListed(output->chart())) {
            // The chart follows a checkpoint, so one was deleted. To start again would replace a finished model.
            formats::fail(output->path(), "no longer has its run's checkpoint; choose another output");
        }
        forEachRank(context, [&](IExecutionContext& rank) {
            ModelTrainerOptions own = plan.summary.options;
            if (&rank != &context) own.onProgress = {};
            trainerOn(rank).emplace(rank, plan.model, stored, own, resumed);
        });
        // Until now, a failure has left a new folder empty, and so free for another try.
        if (isNew) formats::writeText(output->settings(), settings);
        return {output ? std::optional{output->log()} : std::nullopt, resumed ? resumed->notes() : ""};
    }

    std::optional<ModelTrainer>& trainerOn(const IExecutionContext& rank) {
        return trainers[rank.getSpec().rank.index - context.getSpec().rank.index];
    }

    /// Calls `work` with each trainer of this process, and returns the result that they share.
    template <class Work>
    auto onEachTrainer(const Work& work) {
        decltype(work(*trainers.front())) shared{};
        forEachRank(context, [&](IExecutionContext& rank) {
            const auto found = work(*trainerOn(rank));
            if (&rank == &context) shared = found;
        });
        return shared;
    }

    std::int64_t steps() const { return std::ssize(log.records()); }

    StepRecord step() {
        requireWhole();
        StepRecord record;
        std::vector<Example> examples;
        isMidStep = true;
        for (const std::size_t index : order.next())
            record.tokens += rowsOf(examples.emplace_back(plan.data.examples[index]), plan.model);
        record.result =
            onEachTrainer([&](ModelTrainer& trainer) { return trainer.trainer().result(trainer.step(examples)); });

        const std::int64_t taken = steps() + 1;
        const bool isLast = taken == plan.summary.steps;
        const std::int64_t period = options.validateEvery.value_or(ceilDiv(plan.summary.steps, usualValidations));
        if (options.validationFile && (isLast || taken % period == 0)) record.validationLoss = validate();
        log.add(record);
        isMidStep = false;

        const std::span records{log.records()};
        if (records.size() >= mostSkippedInARow && std::ranges::all_of(records.last(mostSkippedInARow), isSkipped))
            failDiverged(mostSkippedInARow);
        isStopping = processes.ofAny(std::exchange(wantsToStop, false));
        const bool isDue = options.saveEvery ? taken % *options.saveEvery == 0
                                             : processes.ofFirst(Clock::now() - saved >= usualTimeBetweenCheckpoints);
        if (isDue && !isLast) checkpoint();
        return record;
    }

    float validate() {
        constexpr std::int64_t tokensAtOnce = 1 << 18;
        const ExampleStore& all = plan.validation.examples;
        double sum = 0;
        std::int64_t allTerms = 0;
        for (std::size_t next = 0; next < all.size();) {
            std::vector<Example> some;
            std::int64_t terms = 0;
            for (std::int64_t tokens = 0; next < all.size() && tokens < tokensAtOnce; tokens += all.tokensOf(next++))
                terms += termsOf(some.emplace_back(all[next]), plan.model);
            sum += onEachTrainer([&](ModelTrainer& trainer) { return trainer.validate(some); }) *
                   static_cast<double>(terms);
            allTerms += terms;
        }
        return static_cast<float>(sum / static_cast<double>(allTerms));
    }

    /// After a step that failed part-way, the weights, the log and the order may disagree.
    void requireWhole() const {
        if (isMidStep) throw std::logic_error("a step failed, so the run can only be resumed from its checkpoint");
    }

    void checkpoint() {
        requireWhole();
        forEachRank(context,
                    [&](IExecutionContext& rank) { trainerOn(rank)->trainer().save(checkpointFile, log.text()); });
        saved = Clock::now();
        if (output) formats::writeText(output->chart(), log.chart(plan.summary.steps));
    }

    void finish() {
        requireWhole();
        if (steps() > 0 && std::ranges::all_of(log.records(), isSkipped)) failDiverged(log.records().size());
        forEachRank(context, [&](IExecutionContext& rank) {
            detail::readOnFirstRank(rank, *trainerOn(rank)->trainer().trainedWeights(),
                                    [&](const WeightSource& trained) { result.write(output.value().path(), trained); });
        });
        checkpoint();
    }

    IExecutionContext& context;
    Processes processes{context};
    FineTuningOptions options;
    RunPlan plan;
    SafeTensors stored;
    TunedModel result;
    fs::path checkpointFile;
    std::optional<tuning::OutputFolder> output;  ///< Only the first process has it.
    /// One for each rank of this process.
    std::vector<std::optional<ModelTrainer>> trainers = decltype(trainers)(processes.ranksHere());
    TrainingLog log;
    tuning::ExampleOrder order = plan.order();
    Clock::time_point saved = Clock::now();
    bool isMidStep = false;
    bool wantsToStop = false;  ///< The other processes have yet to hear of it.
    bool isStopping = false;
    detail::ExclusiveUse exclusiveUse{"this fine-tuner"};
};

void FineTuningOptions::setSchedule(std::string_view name) {
    constexpr std::array all{Schedule::Constant, Schedule::Linear, Schedule::Cosine};
    const auto* const found = std::ranges::find(all, name, nameOf);
    require(found != all.end(), "unknown schedule '{}': expected constant, linear or cosine", name);
    schedule = *found;
}

FineTuningPlan FineTuner::plan(const DeviceSpec& target, const ModelFiles& files, const std::optional<fs::path>& data,
                               const FineTuningOptions& options, const std::vector<ModelFamily>& families) {
    return RunPlan::make(target, files, data, options, families, today()).summary;
}

FineTuner::FineTuner(IExecutionContext& context, const ModelFiles& files, const fs::path& data, const fs::path& output,
                     const FineTuningOptions& options, const std::vector<ModelFamily>& families) {
    const Processes processes{context};
    processes.together([&] {
        RunStart start;
        if (processes.isFirst()) {
            tuning::OutputFolder::check(output, files.base(),
                                        options.resume);  // First, since the data may take minutes.
            start = startOfRun(tuning::OutputFolder::settingsIn(output));
        }
        start = processes.ofFirst(start);
        FineTuningOptions kept = options;
        if (kept.model.passes == 0) kept.model.passes = start.passes;  // So a step is the same on any number of ranks.
        state_ = std::make_unique<State>(context, files, output, kept,
                                         RunPlan::make(context.getSpec(), files, data, kept, families, start.date));
    });
}

FineTuner::FineTuner(FineTuner&&) noexcept = default;
FineTuner& FineTuner::operator=(FineTuner&&) noexcept = default;
FineTuner::~FineTuner() = default;

const FineTuningPlan& FineTuner::plan() const noexcept {
    return state_->plan.summary;
}

const std::vector<StepRecord>& FineTuner::history() const noexcept {
    return state_->log.records();
}

bool FineTuner::isDone() const noexcept {
    return state_->steps() == plan().steps;
}

std::optional<std::string> FineTuner::warning() const {
    std::vector<float> losses;
    losses.reserve(history().size());
    for (const StepRecord& record : history()) losses.push_back(record.result.loss);
    const std::optional<tuning::BlowUp> found = tuning::findBlowUp(losses);
    if (!found) return std::nullopt;
    return formatted(
        "the loss blew up at step {}, from about {:.4g} to {:.4g}, and did not come back, so the result is "
        "likely to be spoilt; lower the learning rate",
        found->index + 1, found->usual, losses[found->index]);
}

StepRecord FineTuner::step() {
    State& state = *state_;
    const auto claim = state.exclusiveUse.claim();
    if (isDone()) throw std::logic_error("the run has taken all its steps");
    StepRecord record;
    state.processes.together([&] { record = state.step(); });
    return record;
}

void FineTuner::requestStop() {
    State& state = *state_;
    const auto claim = state.exclusiveUse.claim();
    if (!state.isStopping) (state.processes.areSeveral() ? state.wantsToStop : state.isStopping) = true;
}

bool FineTuner::isStopping() const noexcept {
    return state_->isStopping;
}

void FineTuner::checkpoint() {
    State& state = *state_;
    const auto claim = state.exclusiveUse.claim();
    state.processes.together([&] { state.checkpoint(); });
}

void FineTuner::finish() {
    State& state = *state_;
    const auto claim = state.exclusiveUse.claim();
    state.processes.together([&] { state.finish(); });
}

}  // namespace keel
