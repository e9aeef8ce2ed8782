// Training whole models, against the losses of PyTorch and PEFT.

#include <catch2/generators/catch_generators_range.hpp>
#include <cmath>
#include <cstddef>
#include <filesystem>
#include <stdexcept>
#include <vector>

#include "FineTuning/RecordedRun.h"

using namespace keel;
using namespace keel::test;

TEMPLATE_TEST_CASE("Twenty steps follow PyTorch's losses, and with a LoRA PEFT's", "[training]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const json& runs = recordedRuns()["runs"];
    const json& run = runs[GENERATE_REF(range(std::size_t{0}, runs.size()))];
    if (run["model"] != "opt") RecordedRun{run}.checkFollowed(*context, 1e-3);
}

TEMPLATE_TEST_CASE("A step of several passes follows the same losses", "[training]", Cpu, Cuda) {
    RecordedRun run = RecordedRun::of(GENERATE("gpt2", "bert-classifier"), GENERATE(false, true));
    run.options.chunk = 80;
    run.options.examples = 2;
    run.options.passes = 2;
    run.checkFollowed(*contextOn(TestType::id), 1e-3);
}

TEMPLATE_TEST_CASE("Training in bf16 stays near fp32", "[training]", Cpu, Cuda) {
    RecordedRun run = RecordedRun::of(GENERATE("llama", "gemma3"), GENERATE(false, true));
    run.options.type = DType::BF16;
    run.checkFollowed(*contextOn(TestType::id), 0.1);
}

TEMPLATE_TEST_CASE("Recomputing blocks changes no bit, even with dropout", "[training]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    RecordedRun run =
        RecordedRun::of(GENERATE("qwen3", "gemma4-unified", "qwen3.5", "bert-classifier"), GENERATE(false, true));
    const std::vector<float> plain = run.losses(*context);
    run.options.dropout = 0.2F;
    const std::vector<float> dropped = run.losses(*context);
    run.options.recomputedBlocks = run.model.layers;
    CHECK(run.losses(*context) == dropped);
    CHECK(dropped != plain);
}

TEMPLATE_TEST_CASE("A LoRA learns over quantized weights, in the bytes that were planned", "[training]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const std::filesystem::path folder = sourcePath("Models/keel-tiny");
    const ModelConfig model = ModelConfig::read(folder);
    ModelTrainerOptions options{.chunk = 32, .loraRank = 4, .optimizer = {.learningRate = 5e-3}, .validates = true};
    options.setWeights(GENERATE("bf16", "fp8", "int4"));
    const TrainingFootprint planned = ModelTrainer::footprint(context->getSpec(), model, options);
    ModelTrainer trainer{*context, model, SafeTensors{folder}, options};

    const std::vector<Example> examples{{{5, 900, 17, 1200, 33, 0}}, {{700, 41, 41, 8}}};
    const float before = trainer.validate(examples);
    CHECK(std::abs(trainer.trainer().result(trainer.step(examples)).loss - before) < 0.05);
    for (int step = 0; step < 20; ++step) trainer.step(examples);
    CHECK(trainer.validate(examples) < before / 4);
    CHECK(context->getMemoryUse().deviceBytes == planned.whole.total());
    // Rank 4 on seven layers in each of four blocks, whose inputs and outputs add up to 2,432.
    CHECK(planned.parameters == 4 * 4 * 2432);
}

TEST_CASE("A budget gets the largest pass that fits, and recomputation only if that pays", "[training]") {
    const DeviceSpec card = DeviceSpec::named("h100");
    const ModelConfig model = ModelConfig::fromJson(R"({"model_type": "gpt2", "dtype": "bfloat16"})");
    const auto peakOf = [&](const ModelTrainerOptions& options) {
        return ModelTrainer::footprint(card, model, options).whole.peak();
    };
    const std::size_t ofEight = peakOf({.sequences = 8});
    const ModelTrainerOptions roomy = ModelTrainer::fastestWithin(card, model, ofEight).value();
    CHECK(roomy.chunk == 8 * 1024);
    CHECK(roomy.recomputedBlocks == 0);

    ModelTrainerOptions tight = ModelTrainer::fastestWithin(card, model, ofEight * 3 / 4, {.sequences = 8}).value();
    CHECK(tight.chunk == 8 * 1024);
    CHECK(peakOf(tight) <= ofEight * 3 / 4);
    --tight.recomputedBlocks.value();
    CHECK(peakOf(tight) > ofEight * 3 / 4);
    CHECK(!ModelTrainer::fastestWithin(card, model, std::size_t{1} << 30));
}

TEST_CASE("A trainer refuses what it cannot follow, and goes on", "[training]") {
    const auto context = contextOn(Cpu::id);
    const RecordedRun run = RecordedRun::of("llama", false);
    const auto refuses = [&](const ModelTrainerOptions& options, const char* words) {
        CHECK_REFUSED(ModelTrainer::resolve(context->getSpec(), run.model, options), std::invalid_argument, words);
    };
    refuses({.type = DType::F16}, "fp16 is too narrow");
    refuses({.quantization = Quantization::Int4}, "give them a LoRA");
    refuses({.context = 321}, "a context from 1 to 320");
    refuses({.recomputedBlocks = 3}, "0 to 2 blocks");
    refuses({.loraRank = 2, .loraLayers = {"proj"}}, "is called 'proj'");
    refuses({.loraAlpha = 2}, "need its rank");
    refuses({.dropout = 1}, "a dropout");
    refuses({.hasNewHead = true}, "only a classifier");

    ModelTrainer trainer{*context, run.model, run.weights, run.options};
    const auto refusesStep = [&](const std::vector<Example>& examples, const char* words) {
        CHECK_REFUSED(trainer.step(examples), std::invalid_argument, words);
    };
    refusesStep({}, "one example or more");
    refusesStep({{{1, 2}}, {{1, 96}}}, "index 1: it has the token 96");
    refusesStep({{{1}}}, "too few tokens");
    refusesStep({{{1, 2}, {true}}}, "2 ids and 1 marks");
    refusesStep({{std::vector(82, 1)}}, "the context is 80");
    refusesStep({{std::vector(60, 1)}, {std::vector(60, 1)}}, "fill 2 passes");
    CHECK(std::abs(trainer.trainer().result(trainer.step(run.batch(0))).loss - run.run["losses"][0].get<float>()) <
          1e-3);
}
