#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "Training/Regression.h"

using namespace keel;
using namespace keel::test;

namespace {

constexpr std::size_t mebibyte = std::size_t{1} << 20;

/// Eight layers, each with a million weights.
LossBuilder towerOf(std::int64_t rows) {
    return [rows](Graph& graph) {
        Value x = graph.input("x", DType::BF16, {rows, 1024});
        for (int i = 0; i < 8; ++i) {
            const std::string layer = "layers." + std::to_string(i);
            x = linear(x, layer + ".fc", {.features = 1024, .bias = false});
            x = unary(unary(x, Unary::Sin, layer + ".sin"), Unary::Gelu, layer + ".gelu");
        }
        return reduce(x, Reduction::Mean, {.fp32Output = true});
    };
}

ParameterPolicy headOnly(std::string_view name) {
    return {.frozen = !name.starts_with("head.")};
}

}  // namespace

TEMPLATE_TEST_CASE("A trainer allocates its footprint, and nothing as it runs", "[training]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const Regression model{.type = GENERATE(DType::F32, DType::BF16), .microBatches = GENERATE(1, 2)};
    const TrainerOptions options{.accumulates = model.microBatches > 1, .validates = true};
    const TrainingFootprint planned = Trainer::footprint(context->getSpec(), model, options);
    Trainer trainer{*context, model, model.file, options};
    CHECK(trainer.footprint() == planned);
    CHECK(planned.parameters == 7 * 12 + 2 * 12 + 13 * 3);

    const MemoryUse bound = context->getMemoryUse();
    CHECK(bound.deviceBytes == planned.weights + planned.gradients + planned.optimizer + planned.activations);
    CHECK(bound.peakDeviceBytes == planned.whole.peak());
    CHECK(bound.pinnedBytes == planned.whole.pinned);
    model.train(trainer);
    trainer.validate();
    CHECK(context->getMemoryUse().allocations == bound.allocations);
}

TEST_CASE("A footprint needs no GPU, and gradients are held once", "[training]") {
    const DeviceSpec card = DeviceSpec::named("h100");
    const TrainingFootprint single = Trainer::footprint(card, towerOf(16));
    const TrainingFootprint summed = Trainer::footprint(card, towerOf(16), {.accumulates = true});
    for (const TrainingFootprint& footprint : {single, summed}) {
        CHECK(footprint.weights == 16 * mebibyte);
        CHECK(footprint.gradients == 32 * mebibyte);
        CHECK(footprint.optimizer / mebibyte == 96);
        CHECK(footprint.activations - card.workspaceBytes < 6 * mebibyte);  // One layer's gradient is four.
    }
    CHECK(Trainer::footprint(card, towerOf(16), {.optimizer = {.algorithm = Algorithm::Sgd}}).optimizer / mebibyte ==
          32);

    // With many rows, gradients fit where the activations were.
    const TrainingFootprint wide = Trainer::footprint(card, towerOf(8192));
    CHECK(wide.whole.total() + 16 * mebibyte <
          Trainer::footprint(card, towerOf(8192), {.accumulates = true}).whole.total());
    TrainerOptions recomputing;
    for (int i = 0; i < 8; ++i) recomputing.recomputed.push_back("layers." + std::to_string(i) + ".");
    CHECK(Trainer::footprint(card, towerOf(8192), recomputing).activations < wide.activations * 2 / 3);
}

TEMPLATE_TEST_CASE("Training gives the same bits, however it is run", "[training]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const Regression model{.type = DType::BF16, .dropoutRate = 0.25F};
    const auto train = [&](const TrainerOptions& options) {
        const auto own = contextOn(TestType::id);
        Trainer trainer{*own, model, model.file, options};
        model.train(trainer);
        return valuesOf(*trainer.trainedWeights());
    };
    const std::map<std::string, Numbers> expected = train({});
    CHECK(train({}) == expected);
    CHECK(train({.network = {.replay = false}}) == expected);
    CHECK(train({.placement = Placement::Guarded}) == expected);
    CHECK(train({.accumulates = true}) == expected);
    CHECK(train({.recomputed = {"hidden", "dropout", "norm"}}) == expected);
    CHECK(train({.seed = 1}) != expected);
}

TEMPLATE_TEST_CASE("Master weights keep what bf16 would lose", "[training]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const Regression model{.type = DType::BF16};
    Trainer trainer{*context, model, model.file, {.optimizer = Regression::optimizerOf("sgd")}};
    CHECK(valuesOf(*trainer.storedWeights(), "head.weight") == valuesOf(model.file, "head.weight"));
    model.train(trainer);
    model.checkEndsAsPyTorch(trainer, "sgd", 5e-3);
}

TEMPLATE_TEST_CASE("Frozen weights stay, and only the others are handed back as trained", "[training]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const Regression model;
    Trainer trainer{*context, model, model.file, {.optimizer = {.weightDecay = 0.1}, .policy = headOnly}};
    model.train(trainer);
    CHECK(trainer.trainedWeights()->names() == std::vector<std::string>{"head.bias", "head.weight"});
    CHECK_REFUSED(trainer.trainedWeights()->describe("norm.bias"), std::runtime_error, "no weight 'norm.bias'");
    const std::map<std::string, Numbers> all = valuesOf(*trainer.storedWeights());
    CHECK(all.size() == 6);
    for (const auto& [name, values] : all) CHECK((values == valuesOf(model.file, name)) == headOnly(name).frozen);
}

TEMPLATE_TEST_CASE("New weights are drawn by the seed and their names", "[training]", Cpu, Cuda) {
    const auto draw = [](DeviceId device, std::uint64_t seed) {
        const auto loss = [](Graph& graph) {
            graph.weight("ones", DType::F32, {3}, {.mean = 1, .deviation = 0});
            const WeightOptions joined{.parts = {{"a", 100}, {"b", 100}}, .mean = 3, .deviation = 2};
            return reduce(graph.weight("ab", DType::BF16, {200, 1001}, joined), Reduction::Mean);
        };
        const auto context = contextOn(device);
        return valuesOf(*Trainer{*context, loss, RandomWeights{}, {.seed = seed}}.storedWeights());
    };
    const std::map<std::string, Numbers> drawn = draw(TestType::id, 5);
    CHECK(drawn == draw(Cpu::id, 5));
    CHECK(drawn.at("a") != draw(TestType::id, 6).at("a"));
    CHECK(drawn.at("a") != drawn.at("b"));
    CHECK(drawn.at("ones") == Numbers{1, 1, 1});

    // The standard normal distribution's first four moments, and no likeness between neighbours.
    const Numbers& values = drawn.at("a");
    Numbers means(5);
    for (std::size_t i = 1; i < values.size(); ++i) {
        const double z = (values[i] - 3) / 2;
        const Numbers terms{z, z * z, z * z * z, z * z * z * z / 3, z * (values[i - 1] - 3) / 2};
        for (std::size_t j = 0; j < terms.size(); ++j) means[j] += terms[j] / static_cast<double>(values.size());
    }
    checkClose(means, {0, 1, 0, 1, 0}, 0.04);
}

TEST_CASE("Only a weight that is said to be new may be missing", "[training]") {
    CpuExecutionContext context{Cpu::id, 1};
    const Regression model;
    HostWeights headless{model.file};
    headless.remove("head.weight");
    CHECK_REFUSED((Trainer{context, model, headless}), std::runtime_error, "head.weight");

    const Trainer trainer{context, model, headless, {.isNew = [](std::string_view) { return true; }}};
    CHECK(valuesOf(*trainer.storedWeights(), "head.bias") == valuesOf(model.file, "head.bias"));
    CHECK(std::ranges::count(valuesOf(*trainer.storedWeights(), "head.weight"), 0.0) == 0);
}

TEMPLATE_TEST_CASE("Validation sees the latest weights, without dropout, and changes nothing", "[training]", Cpu,
                   Cuda) {
    const auto context = contextOn(TestType::id);
    const TrainerOptions options{.optimizer = Regression::optimizerOf("adamw"), .validates = true};
    const Regression model;
    const Numbers expected = valuesOf(model.file, "adamw.results");
    Trainer trainer{*context, model, model.file, options};
    for (std::int64_t step = 0; step < Regression::steps; ++step) {
        model.write(trainer, step);
        checkClose({trainer.validate()}, {expected[3 * step]}, 2e-5);
        trainer.step();
    }
    model.checkEndsAsPyTorch(trainer, "adamw");

    Trainer dropping{*context, Regression{.dropoutRate = 0.5F}, model.file, options};
    model.write(dropping, 0);
    checkClose({dropping.validate()}, {expected[0]}, 2e-5);
    const std::vector<float> guess = dropping.read<float>("guess");
    dropping.step();
    CHECK(dropping.read<float>("guess") != guess);
}

TEMPLATE_TEST_CASE("Inputs come from device memory, in either graph's shape", "[training]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const auto loss = [](Graph& graph) {
        const Value x = graph.input("x", DType::F32, {graph.purpose() == Purpose::Training ? 2 : 4});
        return reduce(x * graph.weight("w", DType::F32, {1}, {.mean = 1, .deviation = 0}), Reduction::Sum);
    };
    Trainer trainer{*context, loss, RandomWeights{}, {.optimizer = {.algorithm = Algorithm::Sgd}, .validates = true}};
    const Buffer memory = context->allocate(16);
    context->upload(memory.data(), encode(DType::F32, Numbers{1, 2, 3, 4}));

    trainer.write("x", TensorView{memory.data(), DType::F32, {2}});
    CHECK(trainer.result(trainer.step(0.5)) == StepResult{.loss = 3, .gradientNorm = 3, .learningRate = 0.5});
    trainer.write("x", TensorView{memory.data(), DType::F32, {4}});
    CHECK(trainer.validate() == -5);
    CHECK_REFUSED(trainer.write("x", TensorView{memory.data(), DType::I32, {2}}), std::invalid_argument,
                  "cannot write int32 [2] to 'x'");
}

TEST_CASE("Each micro-batch has a dropout seed of its own", "[training]") {
    CpuExecutionContext context{Cpu::id, 1};
    const Regression model;
    std::set<std::int64_t> seeds;
    for (std::uint64_t seed = 0; seed < 3; ++seed) {
        Trainer trainer{context, model, model.file, {.accumulates = true, .seed = seed}};
        for (int pass = 0; pass < 9; ++pass) {
            pass % 3 < 2 ? trainer.accumulate() : static_cast<void>(trainer.step());
            seeds.insert(trainer.read<std::int64_t>(dropoutSeedName).front());
        }
    }
    CHECK(seeds.size() == 27);
}

TEST_CASE("A trainer names what it cannot do", "[training]") {
    CpuExecutionContext context{Cpu::id, 1};
    const auto checkPlan = [&](const LossBuilder& loss, const char* words, const TrainerOptions& options = {}) {
        CHECK_REFUSED(Trainer::footprint(context.getSpec(), loss, options), std::invalid_argument, words);
    };
    const Regression model;
    checkPlan(Regression{.type = DType::F16}, "is fp16");
    checkPlan(model, "nothing to train", {.policy = [](std::string_view) { return ParameterPolicy{.frozen = true}; }});
    checkPlan(model, "learning rate", {.optimizer = {.learningRate = -1}});
    checkPlan([](Graph& graph) { return -graph.weight("w", DType::F32, {2}); }, "a loss is one floating number");
    checkPlan(
        [](Graph& graph) {
            return graph.weight("w", DType::F32, {1}) * graph.weight("twin", DType::F32, {1}, {.parts = {{"w", 1}}});
        },
        "both hold 'w'");
    CHECK_REFUSED((Trainer{context, model, {}}), std::invalid_argument, "needs a source of weights");

    Trainer trainer{context, model, model.file};
    CHECK_REFUSED(trainer.accumulate(), std::invalid_argument, "set `accumulates`");
    CHECK_REFUSED(trainer.validate(), std::invalid_argument, "set `validates`");
    CHECK_REFUSED(trainer.step(NAN), std::invalid_argument, "learning rate is nan");
    CHECK_REFUSED(trainer.result(0), std::invalid_argument, "has not taken step 0");
    for (std::int64_t step = 0; step <= Trainer::keptResults; ++step) trainer.step(static_cast<double>(step) / 1024);
    CHECK(trainer.result(1).learningRate == 1.0 / 1024);
    CHECK_REFUSED(trainer.result(0), std::invalid_argument, "is gone");
}

TEMPLATE_TEST_CASE("A masked row teaches nothing if it is finite, and otherwise skips the step", "[training]", Cpu,
                   Cuda) {
    const auto loss = [](Graph& graph) {
        const Value logits = linear(graph.input("x", DType::F32, {2, 2}), "head", {.features = 3});
        return crossEntropy(logits, graph.input("targets", DType::I32, {2}));
    };
    const auto context = contextOn(TestType::id);
    const auto stepWith = [&](float padding) {
        Trainer trainer{*context, loss, RandomWeights{}};
        trainer.write("x", std::vector{1.0F, 2.0F, padding, padding});
        trainer.write("targets", std::vector{2, -1});
        return trainer.result(trainer.step());
    };
    CHECK(stepWith(1e6F) == stepWith(0));
    // As in PyTorch, the weight's gradient has the row times zero.
    CHECK(stepWith(NAN).loss == stepWith(0).loss);
    CHECK(stepWith(NAN).skipped);
}
