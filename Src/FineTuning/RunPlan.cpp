module;

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <nlohmann/json.hpp>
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
#include "FineTuning/ExampleOrder.h"
#include "FineTuning/Fingerprint.h"
#include "FineTuning/OutputFolder.h"
#include "Formats/Support/File.h"
#include "Formats/Support/JsonFile.h"
#include "Formats/Support/Utf8.h"

module Keel.FineTuning;

import Keel.Compute;
import Keel.Formats;
import Keel.Graph;
import Keel.Models;
import Keel.Training;
import :ModelLoss;
import :RunPlan;
import :TunedModel;

namespace keel {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

/// A checkpoint holds the log, which this keeps to about 100 MB.
constexpr std::int64_t mostSteps = 1'000'000;
constexpr int settingsVersion = 1;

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

/// A pass that holds the longest example, and is no larger than the data can fill.
void sizeToData(const DeviceSpec& target, const RunPlan& plan, bool hasBudget, ModelTrainerOptions& options) {
    std::int64_t longest = 1;
    std::int64_t total = 0;
    for (const TrainingData* const data : {&plan.data, &plan.validation}) {
        for (const Example& example : data->examples) longest = std::max(longest, rowsOf(example, plan.model));
    }
    for (const Example& example : plan.data.examples) total += rowsOf(example, plan.model);
    constexpr std::int64_t tile = 64;
    options.context = std::min(roundUp(longest, tile), plan.model.contextLimit);
    if (!hasBudget) options.chunk = std::min(usualChunk(target), roundUp(total, tile));
}

ModelTrainerOptions withinBudget(const DeviceSpec& target, const ModelConfig& model, std::size_t budget,
                                 ModelTrainerOptions options) {
    if (const auto fastest = ModelTrainer::fastestWithin(target, model, budget, options)) return *fastest;
    if (!options.chunk && !options.sequences) options.sequences = 1;
    DeviceSpec full = target;
    full.memoryBytes = 0;  // So that every block is recomputed.
    throw std::runtime_error(formatted(
        "no training step fits in {}: the smallest takes {}. A shorter context, a LoRA or int4 weights would take less",
        formatBytes(budget), formatBytes(ModelTrainer::footprint(full, model, options).whole.peak())));
}

std::int64_t stepsIn(int epochs, tuning::ExampleOrder order) {
    std::int64_t steps = 0;
    for (; order.epochs() < epochs; order.next())
        require(++steps <= mostSteps, "{} epochs are more than the limit of {} steps", epochs, mostSteps);
    return steps;
}

/// The start of each tensor is enough to tell one fine-tune from another.
std::uint64_t fingerprintOf(const WeightSource& weights, const std::string& config) {
    tuning::Fingerprint fingerprint;
    fingerprint.add(config);
    for (const std::string& name : weights.names()) {
        const auto [type, shape] = weights.describe(name);
        std::string start(std::min<std::size_t>(shape.elements() * sizeOf(type), 4096), '\0');
        weights.read(name, 0, std::as_writable_bytes(std::span{start}));
        fingerprint.add(start);
    }
    return fingerprint.value;
}

}  // namespace

RunPlan RunPlan::make(const DeviceSpec& target, const ModelFiles& files, const std::optional<fs::path>& data,
                      const FineTuningOptions& options, const std::vector<ModelFamily>& families) {
    check(files, options);
    const ModelConfig base = ModelConfig::read(files, families);
    ModelTrainerOptions sized = options.model;
    const bool isSized = sized.context || sized.chunk || sized.sequences;
    const std::int64_t usual = std::min(sized.chunk.value_or(usualChunk(target)), base.contextLimit);
    DataOptions how{sized.context, sized.context.value_or(usual), options.chatTemplate, {options.labels}};
    if (isSized) how.context = how.piece;

    TrainingData examples = data ? TrainingData::read(*data, files, base, how) : TrainingData{.labels = how.labels};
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
    RunPlan plan{sized.hasNewHead ? ModelConfig::fromJson(config, families) : base, config, std::move(examples)};
    if (options.validationFile) plan.validation = TrainingData::read(*options.validationFile, files, base, how);
    if (data && !isSized) sizeToData(target, plan, options.budget.has_value(), sized);

    Optimizer& optimizer = sized.optimizer;
    optimizer.learningRate = options.learningRate.value_or(sized.loraRank > 0 ? 3e-4 : 5e-5);
    optimizer.weightDecay = options.weightDecay;
    if (options.clipNorm != 0) optimizer.clipNorm = options.clipNorm;
    FineTuningPlan& summary = plan.summary;
    summary.options = options.budget ? withinBudget(target, plan.model, *options.budget, sized)
                                     : ModelTrainer::resolve(target, plan.model, sized);
    summary.labels = plan.model.labels;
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
    std::vector<std::int64_t> rows;
    rows.reserve(data.examples.size());
    for (const Example& example : data.examples) rows.push_back(rowsOf(example, model));
    const ModelTrainerOptions& options = summary.options;
    return {std::move(rows), {options.chunk.value(), options.examples.value(), options.passes}, options.seed};
}

std::string_view nameOf(Schedule schedule) noexcept {
    if (schedule == Schedule::Constant) return "constant";
    return schedule == Schedule::Linear ? "linear" : "cosine";
}

void recordSettings(const fs::path& path, const RunPlan& plan, const FineTuningOptions& options,
                    const WeightSource& base) {
    const ModelTrainerOptions& model = plan.summary.options;
    const auto hex = [](std::uint64_t fingerprint) { return formatted("{:016x}", fingerprint); };
    tuning::Fingerprint chatTemplate;
    chatTemplate.add(options.chatTemplate.value_or(""));
    const Json settings{{"version", settingsVersion},
                        {"data", hex(plan.data.fingerprint)},
                        {"labels", plan.summary.labels},
                        {"model", hex(fingerprintOf(base, plan.config))},
                        {"chatTemplate", hex(chatTemplate.value)},
                        {"type", toString(model.type.value())},
                        {"quantization", toString(model.quantization)},
                        {"context", model.context.value()},
                        {"chunk", model.chunk.value()},
                        {"examples", model.examples.value()},
                        {"passes", model.passes},
                        {"loraRank", model.loraRank},
                        {"loraAlpha", model.loraAlpha.value_or(0)},
                        {"loraLayers", model.loraLayers},
                        {"dropout", model.dropout},
                        {"seed", model.seed},
                        {"learningRate", model.optimizer.learningRate},
                        {"schedule", nameOf(options.schedule)},
                        {"warmupSteps", options.warmupSteps ? Json(*options.warmupSteps) : Json("default")},
                        {"weightDecay", options.weightDecay},
                        {"clipNorm", options.clipNorm}};
    if (!formats::isListed(path)) return tuning::writeWhole(path, settings.dump(2) + "\n");

    const JsonValue version = formats::readJson(path)["version"];
    if (version.integer(1, INT32_MAX) != settingsVersion) version.unsupported("a newer Keel began this run");
    const Json earlier = Json::parse(readTextFile(path), nullptr, false);
    for (const auto& [key, value] : settings.items()) {
        const Json old = earlier.contains(key) ? earlier[key] : Json{};
        if (old == value) continue;
        const bool isHashed = key == "data" || key == "model" || key == "chatTemplate";
        formats::fail(path, isHashed ? formatted("the run began with other {} than this, so it cannot be resumed",
                                                 key == "data" ? key : "files for its " + key)
                                     : formatted("the run began with the {} {}, so it cannot be resumed with {}", key,
                                                 old.dump(), value.dump()));
    }
}

}  // namespace keel
