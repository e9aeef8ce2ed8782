#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "CApi/Model.h"
#include "CApi/Training.h"

import Keel.ByName;
import Keel.FineTuning;

using namespace keel;
using namespace keel::capi;

struct KeelFineTuner {
    std::unique_ptr<IExecutionContext> context;
    FineTuner tuner;
};

namespace {

std::vector<std::string> textsOf(const char* const* texts, std::size_t count, std::string_view what) {
    std::vector<std::string> copies;
    for (const char* const text : arrayOf(texts, count, what)) copies.emplace_back(required(text, what));
    return copies;
}

FineTuningOptions optionsOf(const KeelFineTuningOptions& given) {
    FineTuningOptions options{.model = {.context = unlessZero(given.context),
                                        .chunk = unlessZero(given.chunk),
                                        .loraRank = given.loraRank,
                                        .loraLayers = textsOf(given.loraLayers, given.loraLayerCount, "loraLayers"),
                                        .dropout = given.dropout,
                                        .seed = given.seed},
                              .steps = unlessZero(given.steps),
                              .weightDecay = given.weightDecay,
                              .labels = textsOf(given.labels, given.labelCount, "labels"),
                              .validateEvery = unlessZero(given.validateEvery),
                              .saveEvery = unlessZero(given.saveEvery),
                              .resume = given.resume != 0};
    if (given.weights != nullptr) options.model.setWeights(given.weights);
    if (given.sequences != 0) options.model.sequences = given.sequences;
    if (given.passes != 0) options.model.passes = given.passes;
    if (given.recomputedBlocks != 0) options.model.recomputedBlocks = std::max(given.recomputedBlocks, 0);
    if (given.loraAlpha != 0) options.model.loraAlpha = given.loraAlpha;
    if (given.budget != 0) options.budget = given.budget;
    if (given.epochs != 0) options.epochs = given.epochs;
    if (given.learningRate != 0) options.learningRate = given.learningRate;
    if (given.schedule != nullptr) options.setSchedule(given.schedule);
    if (given.warmupSteps != 0) options.warmupSteps = std::max<std::int64_t>(given.warmupSteps, 0);
    if (given.clipNorm != 0) options.clipNorm = std::max(given.clipNorm, 0.0);
    if (given.chatTemplate != nullptr) options.chatTemplate = given.chatTemplate;
    if (given.validationFile != nullptr) options.validationFile = given.validationFile;
    return options;
}

void writePlan(KeelFineTuningPlan* to, const FineTuningPlan& plan, const DeviceSpec& target) {
    const KeelFineTuningPlan sizes{.context = plan.options.context.value(),
                                   .chunk = plan.options.chunk.value(),
                                   .recomputedBlocks = plan.options.recomputedBlocks.value(),
                                   .steps = plan.steps,
                                   .examples = plan.examples};
    writeStruct(to, "plan", withFootprint(plan.footprint, target, sizes));
}

void writeStep(KeelFineTuningStep* to, const StepRecord& record) {
    writeStruct(to, "step",
                {.tokens = record.tokens,
                 .learningRate = record.result.learningRate,
                 .loss = record.result.loss,
                 .gradientNorm = record.result.gradientNorm,
                 .skipped = record.result.skipped ? 1 : 0,
                 .validated = record.validationLoss ? 1 : 0,
                 .validationLoss = record.validationLoss.value_or(0)});
}

}  // namespace

KeelStatus keelFineTuningPlan(const char* folder, const char* data, const char* target,
                              const KeelFineTuningOptions* options, KeelFineTuningPlan* plan) {
    return keelFineTuningRankPlan(folder, data, target, options, 1, plan);
}

KeelStatus keelFineTuningRankPlan(const char* folder, const char* data, const char* target,
                                  const KeelFineTuningOptions* options, int32_t ranks, KeelFineTuningPlan* plan) {
    return guarded([&] {
        const KeelFineTuningOptions given = readStruct(options, "options");
        const DeviceSpec spec = asRank(describeTarget(required(target, "target"), given.threads), {0, ranks});
        const auto file = data != nullptr ? std::optional<std::filesystem::path>{data} : std::nullopt;
        writePlan(plan, FineTuner::plan(spec, filesOf(folder, {}), file, optionsOf(given)), spec);
    });
}

KeelStatus keelFineTunerCreate(const char* folder, const char* data, const char* output, const char* device,
                               const KeelFineTuningOptions* options, KeelFineTuner** tuner) {
    return guarded([&] {
        KeelFineTuner*& made = handleSlot(tuner, "tuner");
        const KeelFineTuningOptions given = readStruct(options, "options");
        std::unique_ptr<IExecutionContext> context = contextOf(device, given.threads, given.group);
        FineTuner loaded{*context, filesOf(folder, {}), required(data, "data"), required(output, "output"),
                         optionsOf(given)};
        made = new KeelFineTuner{std::move(context), std::move(loaded)};
    });
}

void keelFineTunerDestroy(KeelFineTuner* tuner) {
    delete tuner;
}

KeelStatus keelFineTunerGetPlan(const KeelFineTuner* tuner, KeelFineTuningPlan* plan) {
    return guarded([&] {
        const auto& [context, run] = *required(tuner, "tuner");
        writePlan(plan, run.plan(), context->getSpec());
    });
}

int64_t keelFineTunerGetStepCount(const KeelFineTuner* tuner) {
    return tuner != nullptr ? std::ssize(tuner->tuner.history()) : 0;
}

KeelStatus keelFineTunerGetStep(const KeelFineTuner* tuner, int64_t index, KeelFineTuningStep* step) {
    return guarded([&] { writeStep(step, entryOf(required(tuner, "tuner")->tuner.history(), index, "step")); });
}

KeelStatus keelFineTunerGetWarning(const KeelFineTuner* tuner, char** text, size_t* size) {
    return guarded([&] {
        const ArraySlot result{text, size, "text"};
        result.fill(required(tuner, "tuner")->tuner.warning().value_or(""));
    });
}

KeelStatus keelFineTunerStep(KeelFineTuner* tuner, KeelFineTuningStep* step) {
    return guarded([&] {
        if (step != nullptr) checkedSize(step->size, "step");  // Before the step is taken.
        const StepRecord record = required(tuner, "tuner")->tuner.step();
        if (step != nullptr) writeStep(step, record);
    });
}

KeelStatus keelFineTunerRequestStop(KeelFineTuner* tuner) {
    return guarded([&] { required(tuner, "tuner")->tuner.requestStop(); });
}

int32_t keelFineTunerIsStopping(const KeelFineTuner* tuner) {
    return tuner != nullptr && tuner->tuner.isStopping() ? 1 : 0;
}

KeelStatus keelFineTunerCheckpoint(KeelFineTuner* tuner) {
    return guarded([&] { required(tuner, "tuner")->tuner.checkpoint(); });
}

KeelStatus keelFineTunerFinish(KeelFineTuner* tuner) {
    return guarded([&] { required(tuner, "tuner")->tuner.finish(); });
}
