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
#include "Formats/Shards.h"
#include "Formats/Support/File.h"

module Keel.FineTuning;

import Keel.Compute;
import Keel.Formats;
import Keel.Models;
import Keel.Training;
import :ExampleStore;
import :ModelLoss;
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
    State(IExecutionContext& context, const ModelFiles& files, const fs::path& folder, const FineTuningOptions& given,
          RunPlan planned)
        : options(given),
          plan(std::move(planned)),
          stored(files.base()),
          result(files.base(), stored, {context.getSpec(), plan.model, plan.summary.options}, plan.config,
                 options.chatTemplate),
          output(folder, files.base(), options.resume),
          trainer(load(context, files.base())),
          log(output.log(), std::move(earlierLog)) {
        if (std::ssize(log.records()) != trainer.trainer().steps())
            formats::fail(output.checkpoint(), "is not that of a fine-tuning run");
        for (std::size_t step = 0; step < log.records().size(); ++step) order.next();
    }

    ModelTrainer load(IExecutionContext& context, const fs::path& base) {
        const bool isNew = !formats::isListed(output.settings());
        if (!isNew) recordSettings(output.settings(), plan, options, base, stored);
        std::optional<TrainingCheckpoint> resumed;
        if (formats::isListed(output.checkpoint())) {
            resumed.emplace(output.checkpoint());
            require(resumed->steps() <= plan.summary.steps, "the run has taken {} steps, so it cannot end after {}",
                    resumed->steps(), plan.summary.steps);
            earlierLog = resumed->notes();
        } else if (formats::isListed(output.chart())) {
            // The chart follows a checkpoint, so one was deleted. To start again would replace a finished model.
            formats::fail(output.path(), "no longer has its run's checkpoint; choose another output");
        }
        ModelTrainer loaded{context, plan.model, stored, plan.summary.options, resumed};
        // Until now, a failure has left a new folder empty, and so free for another try.
        if (isNew) recordSettings(output.settings(), plan, options, base, stored);
        return loaded;
    }

    std::int64_t steps() const { return std::ssize(log.records()); }

    StepRecord step() {
        if (steps() == plan.summary.steps) throw std::logic_error("the run has taken all its steps");
        requireWhole();
        StepRecord record;
        std::vector<Example> examples;
        isMidStep = true;
        for (const std::size_t index : order.next())
            record.tokens += rowsOf(examples.emplace_back(plan.data.examples[index]), plan.model);
        record.result = trainer.trainer().result(trainer.step(examples));

        const std::int64_t taken = steps() + 1;
        const bool isLast = taken == plan.summary.steps;
        const std::int64_t period = options.validateEvery.value_or(ceilDiv(plan.summary.steps, usualValidations));
        if (options.validationFile && (isLast || taken % period == 0)) record.validationLoss = validate();
        log.add(record);
        isMidStep = false;

        const std::span records{log.records()};
        if (records.size() >= mostSkippedInARow && std::ranges::all_of(records.last(mostSkippedInARow), isSkipped))
            failDiverged(mostSkippedInARow);
        const bool isDue =
            options.saveEvery ? taken % *options.saveEvery == 0 : Clock::now() - saved >= usualTimeBetweenCheckpoints;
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
            sum += trainer.validate(some) * static_cast<double>(terms);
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
        trainer.trainer().save(output.checkpoint(), log.text());
        saved = Clock::now();
        formats::writeText(output.chart(), log.chart(plan.summary.steps));
    }

    void finish() {
        requireWhole();
        if (steps() > 0 && std::ranges::all_of(log.records(), isSkipped)) failDiverged(log.records().size());
        result.write(output.path(), *trainer.trainer().trainedWeights());
        checkpoint();
    }

    FineTuningOptions options;
    RunPlan plan;
    SafeTensors stored;
    TunedModel result;
    tuning::OutputFolder output;
    std::string earlierLog;  ///< Only while loading.
    ModelTrainer trainer;
    TrainingLog log;
    tuning::ExampleOrder order = plan.order();
    Clock::time_point saved = Clock::now();
    bool isMidStep = false;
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
    tuning::OutputFolder::check(output, files.base(), options.resume);  // First, since the data may take minutes.
    const std::chrono::local_days date = dateOfRun(tuning::OutputFolder::settingsIn(output));
    state_ = std::make_unique<State>(context, files, output, options,
                                     RunPlan::make(context.getSpec(), files, data, options, families, date));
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
    return state.step();
}

void FineTuner::checkpoint() {
    State& state = *state_;
    const auto claim = state.exclusiveUse.claim();
    state.checkpoint();
}

void FineTuner::finish() {
    State& state = *state_;
    const auto claim = state.exclusiveUse.claim();
    state.finish();
}

}  // namespace keel
