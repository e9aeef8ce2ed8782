// Fine-tuning on several ranks.

#include <catch2/generators/catch_generators_range.hpp>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include "FineTuning/TrainingFiles.h"

#include "FineTuning/RecordedRun.h"
#include "Training/OnRanks.h"

using namespace keel;
using namespace keel::test;

namespace {

struct Job {
    Job() { writeFile(data, sums(12)); }

    /// As one call on the first rank's context.
    std::vector<StepRecord> run(int ranks, const char* output, std::size_t until = SIZE_MAX) const {
        const auto group = cpuRanks(ranks);
        FineTuner tuner{*group, tinyModel(), data, folder / output, options};
        while (!tuner.isDone() && tuner.history().size() < until) tuner.step();
        tuner.isDone() ? tuner.finish() : tuner.checkpoint();
        return tuner.history();
    }

    TemporaryFolder folder;
    std::filesystem::path data = folder / "data.jsonl";
    FineTuningOptions options{.model = {.type = DType::F32, .chunk = 24, .loraRank = 2, .dropout = 0.1F},
                              .steps = 6,
                              .learningRate = 2e-3,
                              .resume = true};
};

void checkFollows(const std::vector<StepRecord>& found, const std::vector<StepRecord>& expected, double tolerance) {
    REQUIRE(found.size() == expected.size());
    for (std::size_t step = 0; step < found.size(); ++step) {
        CAPTURE(step);
        CHECK(found[step].tokens == expected[step].tokens);
        CHECK(std::abs(found[step].result.loss - expected[step].result.loss) < tolerance);
        CHECK(std::abs(found[step].validationLoss.value_or(0) - expected[step].validationLoss.value_or(0)) < tolerance);
    }
}

}  // namespace

TEST_CASE("Every family follows PyTorch's losses on several ranks", "[training][ranks]") {
    const json& runs = recordedRuns()["runs"];
    const std::size_t index = GENERATE_REF(range(std::size_t{0}, runs.size()));
    if (runs[index]["model"] == "opt") return;
    RecordedRun run{runs[index]};
    // Steps have two to four examples, so on any of these counts a rank is sometimes left with none.
    const int ranks = 2 + static_cast<int>(index % 3);
    run.options.chunk = 80;
    run.options.examples = 1;
    run.options.passes = 4;
    run.options.recomputedBlocks = static_cast<int>(index % 2);
    CAPTURE(run.run["model"], run.run["problem"], run.options.loraRank, ranks);
    const auto losses = onCpuRanks(ranks, [&](IExecutionContext& context) {
        ModelTrainer trainer{context, run.model, run.weights, run.options};
        std::vector<float> found;
        while (found.size() < 8) found.push_back(trainer.trainer().result(trainer.step(run.batch(found.size()))).loss);
        return found;
    });
    for (std::size_t step = 0; step < losses[0].size(); ++step)
        REQUIRE(std::abs(losses[0][step] - run.run["losses"][step].get<double>()) < 1e-3);
}

TEMPLATE_TEST_CASE("A rank with no example has no loss and no gradient", "[training][ranks]", Cpu, Cuda) {
    RecordedRun run = RecordedRun::of(GENERATE("llama", "qwen3.5-moe", "bert-classifier"), true);
    run.options.type = GENERATE(DType::F32, DType::BF16);
    const auto context = contextOn(TestType::id);
    detail::joinAbsentRanks(*context, {1, 2});
    ModelTrainer trainer{*context, run.model, run.weights, run.options};
    CHECK(trainer.trainer().result(trainer.step(run.batch(0))) == StepResult{});
    CHECK(context->getMemoryUse().deviceBytes == trainer.trainer().footprint().whole.total());
    CHECK(context->getMemoryUse().pinnedBytes == trainer.trainer().footprint().whole.pinned);
}

TEST_CASE("A run on 2, then 3, then 1 rank follows one that had a single rank", "[training][ranks]") {
    Job job;
    const std::string weights = GENERATE("fp32", "int4");
    job.options.model.type.reset();
    job.options.model.setWeights(weights);
    job.options.model.loraRank = weights == "fp32" ? 0 : 2;
    job.options.validationFile = job.data;
    job.options.validateEvery = 2;
    job.run(2, "shared", 2);
    job.run(3, "shared", 4);
    const std::vector<StepRecord> history = job.run(1, "shared");

    job.options.model.passes = 2;
    // Over int4 it computes in bf16, which rounds other bits once three ranks have scaled the loss.
    checkFollows(history, job.run(1, "alone"), weights == "fp32" ? 1e-3 : 1e-2);
}

TEST_CASE("Ranks that each make the calls stop at one step, and write what one call does", "[training][ranks]") {
    const Job job;
    const auto stops = onCpuRanks(3, [&](IExecutionContext& context) {
        FineTuner tuner{context, tinyModel(), job.data, job.folder / "each", job.options};
        while (!tuner.isStopping()) {
            tuner.step();
            if (context.getSpec().rank.index == 2 && tuner.history().size() == 2) tuner.requestStop();
        }
        const std::size_t stop = tuner.history().size();
        tuner.checkpoint();
        while (!tuner.isDone()) tuner.step();
        tuner.finish();
        return tuner.isStopping() ? 0 : stop;
    });
    CHECK(stops == std::vector<std::size_t>{3, 3, 3});
    job.run(3, "once");
    CHECK((contentsOf(job.folder / "each") == contentsOf(job.folder / "once")));
}

TEST_CASE("Ranks with other data make nothing", "[training][ranks]") {
    const Job job;
    writeFile(job.folder / "other.jsonl", sums(13));
    const auto start = [&](IExecutionContext& context) {
        const std::filesystem::path data = context.getSpec().rank.isFirst() ? job.data : job.folder / "other.jsonl";
        const FineTuner tuner{context, tinyModel(), data, job.folder / "tuned", job.options};
    };
    CHECK_REFUSED(forEachRank(*cpuRanks(2), start), std::invalid_argument, R"("data": )");
    CHECK(!exists(job.folder / "tuned"));
}

TEST_CASE("A full fine-tune of an 8B model fits four H100s, and not one", "[training][ranks]") {
    const ModelConfig model = ModelConfig::fromJson(R"({"model_type": "llama", "dtype": "bfloat16", "hidden_size": 4096,
        "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
        "vocab_size": 128256})");
    for (const int ranks : {1, 4}) {
        DeviceSpec card = DeviceSpec::named("h100");
        card.rank.count = ranks;
        CHECK(ModelTrainer::footprint(card, model, {.recomputedBlocks = 0}).whole.fits(card) == (ranks == 4));
    }
}
