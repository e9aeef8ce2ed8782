#include <cmath>
#include <cstdint>
#include <format>
#include <stdexcept>
#include <string>
#include <vector>

#include "Bench.h"

#include "Decoders.h"

namespace keel::bench {
namespace {

constexpr int checkedSteps = 4;
constexpr int timedSteps = 4;

struct TrainingRow {
    std::string name;
    ModelConfig model;
    ModelTrainerOptions options;
};

ModelTrainerOptions batchOf(int sequences, std::int64_t tokens, int loraRank = 0) {
    return {.type = DType::BF16,
            .context = tokens,
            .chunk = sequences * tokens,
            .examples = sequences,
            .recomputedBlocks = 0,
            .loraRank = loraRank,
            .optimizer = {.learningRate = 1e-4, .weightDecay = 0.01, .clipNorm = 1}};
}

std::vector<TrainingRow> trainingRows() {
    const ModelConfig gpt2 = ModelConfig::fromJson(R"({"model_type": "gpt2"})");  // Its defaults are the 124M model's.
    ModelTrainerOptions quantized = batchOf(1, 2048, 16);
    quantized.setWeights("int4");
    quantized.recomputedBlocks = shape8b.layers;
    return {{"train.gpt2", gpt2, batchOf(32, 1024)},
            {"train.1b", shape1b.config(), batchOf(8, 2048)},
            {"train.8b.lora", shape8b.config(), batchOf(4, 2048, 16)},
            {"train.8b.qlora", shape8b.config(), quantized}};
}

/// Random tokens cannot be predicted, but the same ones again and again can be learnt.
void checkLearning(ModelTrainer& model, const std::vector<Example>& batch, std::int64_t vocabulary) {
    std::vector<float> losses;
    losses.reserve(checkedSteps);
    for (int i = 0; i < checkedSteps; ++i) losses.push_back(model.trainer().result(model.step(batch)).loss);
    const double aboveChance = losses.front() - std::log(static_cast<double>(vocabulary));
    if (aboveChance > 0 && aboveChance < 1.5 && losses.back() < losses.front()) return;
    throw std::runtime_error(std::format("training went from a loss of {} to {}", losses.front(), losses.back()));
}

void measure(Run& run, const TrainingRow& row) {
    const DeviceId device = DeviceId::parse(run.device);
    const auto context = makeContext(device);
    ModelTrainer model{*context, row.model, RandomWeights{}, row.options};
    const MemoryUse atStart = context->getMemoryUse();

    // The last token of an example is only a target.
    std::vector<Example> batch(row.options.examples.value());
    for (std::size_t i = 0; i < batch.size(); ++i) {
        batch[i].ids = randomRequest(row.model, row.options.context.value() + 1, 1, i).prompt;
    }
    checkLearning(model, batch, row.model.vocabulary);
    const double seconds = medianSeconds(3, [&] {
        std::int64_t last = 0;
        for (int i = 0; i < timedSteps; ++i) last = model.step(batch);
        if (model.trainer().result(last).skipped) throw std::runtime_error("a training step was not finite");
    });

    const TrainingFootprint& planned = model.trainer().footprint();
    const MemoryUse used = context->getMemoryUse();
    if (used.deviceBytes != planned.whole.total() || used.allocations != atStart.allocations) {
        throw std::runtime_error(
            std::format("training took {} bytes, and {} were planned", used.deviceBytes, planned.whole.total()));
    }
    run.add({row.name, static_cast<double>(timedSteps * row.options.chunk.value()) / seconds, "tok/s",
             std::format("{:.1f} ms a step", 1e3 * seconds / timedSteps)});
    run.add({row.name + ".peak", static_cast<double>(used.peakDeviceBytes) / 0x1p30, "GiB",
             std::format("weights {}, gradients {}, optimizer {}, activations {}", formatBytes(planned.weights),
                         formatBytes(planned.gradients), formatBytes(planned.optimizer),
                         formatBytes(planned.activations))});
}

}  // namespace

void measureTraining(Run& run) {
    if (!run.wantsAnyOf("train.")) return;
    for (const TrainingRow& row : trainingRows()) {
        if (run.wants(row.name) || run.wants(row.name + ".peak")) measure(run, row);
    }
}

}  // namespace keel::bench
