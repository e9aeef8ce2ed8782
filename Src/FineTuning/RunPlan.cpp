module;

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <filesystem>
#include <functional>
#include <memory>
#include <nlohmann/json.hpp>
#include <numeric>
#include <optional>
#include <set>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Require.h"
#include "Compute/Arithmetic.h"
#include "FineTuning/ExampleOrder.h"
#include "Formats/Support/File.h"
#include "Formats/Support/JsonFile.h"
#include "Formats/Support/Utf8.h"

module Keel.FineTuning;

import Keel.Compute;
import Keel.Formats;
import Keel.Graph;
import Keel.Models;
import Keel.Training;
import :ExampleStore;
import :ModelLoss;
import :RunPlan;
import :TunedModel;

namespace keel {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

/// A checkpoint holds the log, which this keeps to about 100 MB.
constexpr std::int64_t mostSteps = 1'000'000;

void check(const ModelFiles& files, const FineTuningOptions& options) {
    require(!files.adapter(), "training starts from a whole model, and {} has an adapter; name its base model instead",
            files.adapter().value_or("").string());
    require(!options.steps || !options.epochs, "expected steps or epochs, found both");
    const auto requireCount = [](std::string_view name, std::int64_t count, std::int64_t least) {
        require(count >= least && count <= mostSteps, "expected {} to {} {}, found {}", least, mostSteps, name, count);
    };
    requireCount("steps", options.steps.value_or(1), 1);
    requireCount("epochs", options.epochs.value_or(1), 1);
    requireCount("steps of warm-up", options.warmupSteps.value_or(0), 0);
    requireCount("steps between checkpoints", options.saveEvery.value_or(1), 1);
    requireCount("steps between validations", options.validateEvery.value_or(1), 1);
    require(options.validationFile || !options.validateEvery, "there is no file to validate on");
    require(options.model.optimizer == Optimizer{} && !options.model.validates && !options.model.hasNewHead,
            "a run sets its model's optimizer, validates and hasNewHead itself, from its own options");
    const std::set distinct(options.labels.begin(), options.labels.end());
    require(options.labels.size() != 1 && distinct.size() == options.labels.size(),
            "expected two labels or more, all different");
    for (const std::string& label : options.labels)
        require(!formats::findInvalidUtf8(label), "a label is not valid UTF-8");
}

/// config.json as transformers would save it for a classifier of these labels.
std::string withLabels(const std::string& config, const ModelConfig& base, const ClassLabels& labels,
                       const std::vector<ModelFamily>& families) {
    std::string make;
    const JsonValue classes = formats::parseJson(config, "config.json")["architectures"];
    const std::string_view old = classes.isTruthy() ? classes.elements().front().text() : "";
    const auto family = std::ranges::find_if(
        families, [&](const ModelFamily& one) { return std::ranges::count(one.modelTypes, base.modelType) > 0; });
    for (const std::string& prefix : family->classPrefixes) {
        if (make.empty() || old.starts_with(prefix)) make = prefix;
    }
    Json patch{{"architectures", {make + "ForSequenceClassification"}}, {"problem_type", toString(labels.problem)}};
    for (std::size_t label = 0; label < labels.names.size(); ++label) {
        patch["id2label"][std::to_string(label)] = labels.names[label];
        patch["label2id"][labels.names[label]] = label;
    }
    return patchConfig(patchConfig(config, R"({"id2label":null,"label2id":null,"num_labels":null})"), patch.dump());
}

ModelTrainerOptions withinBudget(const DeviceSpec& target, const ModelConfig& model, std::size_t budget,
                                 ModelTrainerOptions options) {
    if (const auto fastest = ModelTrainer::fastestWithin(target, model, budget, options)) return *fastest;
    if (!options.chunk && !options.sequences) options.sequences = 1;
    DeviceSpec full = target;
    full.memoryBytes = 0;  // So that every block is recomputed.
    throw OverBudget{budget, ModelTrainer::footprint(full, model, options).whole.peak()};
}

std::vector<std::int64_t> rowsOfEach(const ExampleStore& examples, const ModelConfig& model) {
    std::vector<std::int64_t> rows(examples.size());
    for (std::size_t index = 0; index < rows.size(); ++index) rows[index] = rowsOf(examples.tokensOf(index), model);
    return rows;
}

/// A pass that holds the longest example, and is no larger than the data can fill.
void sizeToData(const DeviceSpec& target, const RunPlan& plan, std::optional<std::size_t> budget,
                ModelTrainerOptions& options) {
    const std::vector<std::int64_t> rows = rowsOfEach(plan.data.examples, plan.model);
    const std::int64_t total = std::reduce(rows.begin(), rows.end());
    std::int64_t longest = std::ranges::max(rows);
    for (const std::int64_t each : rowsOfEach(plan.validation.examples, plan.model)) longest = std::max(longest, each);
    constexpr std::int64_t tile = 64;
    options.context = std::min(roundUp(longest, tile), plan.model.contextLimit);
    const std::int64_t largest =
        budget ? withinBudget(target, plan.model, *budget, options).chunk.value() : usualChunk(target);
    options.chunk = std::min(largest, roundUp(total, tile));
}

std::int64_t stepsIn(int epochs, tuning::ExampleOrder order) {
    std::int64_t steps = 0;
    for (; order.epochs() < epochs; order.next())
        require(++steps <= mostSteps, "{} epochs are more than the limit of {} steps", epochs, mostSteps);
    return steps;
}

}  // namespace

OverBudget::OverBudget(std::size_t budget, std::size_t smallest, std::string_view aside)
    : std::runtime_error(formatted("no training step fits in {}: the smallest takes {}{}. A shorter context, a LoRA or "
                                   "int4 weights would take less",
                                   formatBytes(budget), formatBytes(smallest), aside)),
      smallest_(smallest) {}

RunPlan RunPlan::make(const DeviceSpec& target, const ModelFiles& files, const std::optional<fs::path>& data,
                      const FineTuningOptions& options, const std::vector<ModelFamily>& families,
                      std::chrono::local_days date) {
    check(files, options);
    const ModelConfig base = ModelConfig::read(files, families);
    ModelTrainerOptions sized = options.model;
    const bool isSized = sized.context || sized.chunk || sized.sequences;
    const std::int64_t usual = std::min(sized.chunk.value_or(usualChunk(target)), base.contextLimit);
    DataOptions how{sized.context, sized.context.value_or(usual), options.chatTemplate, {options.labels}, date};
    if (isSized) how.context = how.piece;

    StoredData examples = data ? StoredData::read(*data, files, base, how) : StoredData{.labels = how.labels};
    if (!data && options.labels.empty() && base.isTextEncoder()) {
        const ClassLabels& own = base.spec().textEncoder.value().labels;
        examples.labels = own.names.empty() || own.areOfTokens ? ClassLabels{{"LABEL_0", "LABEL_1"}} : own;
    }
    how.labels = examples.labels;
    sized.validates = options.validationFile.has_value();
    sized.hasNewHead = !how.labels.names.empty() &&
                       (how.labels.names != base.labels || base.spec().textEncoder.value().labels.areOfTokens);
    require(!base.isDecoder() || how.labels.names.empty() || sized.loraRank == 0,
            "a decoder is trained as a classifier only whole, and not with a LoRA");

    std::string config = readTextFile(files.base() / "config.json");
    if (sized.hasNewHead) config = withLabels(config, base, how.labels, families);
    RunPlan plan{sized.hasNewHead ? ModelConfig::fromJson(config, families) : base, config, date, std::move(examples)};
    if (options.validationFile) plan.validation = StoredData::read(*options.validationFile, files, base, how);
    if (data && !isSized) sizeToData(target, plan, options.budget, sized);

    Optimizer& optimizer = sized.optimizer;
    optimizer.learningRate = options.learningRate.value_or(sized.loraRank > 0 ? 3e-4 : 5e-5);
    optimizer.weightDecay = options.weightDecay;
    if (options.clipNorm != 0) optimizer.clipNorm = options.clipNorm;
    FineTuningPlan& summary = plan.summary;
    summary.options = options.budget ? withinBudget(target, plan.model, *options.budget, sized)
                                     : ModelTrainer::resolve(target, plan.model, sized);
    summary.labels = plan.model.labels;
    summary.ranks = target.rank.count;
    if (data) {
        summary.examples = std::ssize(plan.data.examples);
        summary.steps = options.steps ? *options.steps : stepsIn(options.epochs.value_or(3), plan.order());
        Optimizer& scheduled = summary.options.optimizer;
        const bool decays = options.schedule != Schedule::Constant;
        scheduled.schedule = options.schedule;
        scheduled.warmupSteps = options.warmupSteps.value_or(decays ? summary.steps / 20 : 0);
        if (decays) scheduled.totalSteps = std::max(summary.steps, scheduled.warmupSteps);
    }
    summary.footprint = ModelTrainer::footprint(target, plan.model, summary.options);
    return plan;
}

tuning::ExampleOrder RunPlan::order() const {
    const ModelTrainerOptions& options = summary.options;
    return {rowsOfEach(data.examples, model),
            {options.chunk.value(), options.examples.value(), options.passes},
            options.seed};
}

std::string_view nameOf(Schedule schedule) noexcept {
    if (schedule == Schedule::Constant) return "constant";
    return schedule == Schedule::Linear ? "linear" : "cosine";
}

}  // namespace keel
