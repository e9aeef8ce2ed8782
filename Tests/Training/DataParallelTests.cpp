#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <iterator>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "Support/FileSizeLimit.h"
#include "Training/Regression.h"

#include "Training/OnRanks.h"

using namespace keel;
using namespace keel::test;

namespace {

using Tensors = std::map<std::string, Numbers>;

/// Ranks take the micro-batches of PyTorch's steps in turn. One that has none left weighs its loss by zero.
struct SharedRegression {
    Value operator()(Graph& graph) const { return model(graph) * graph.input("weight", DType::F32, {1}); }

    void write(Trainer& trainer, std::int64_t round) const {
        const auto [index, count] = trainer.context().getSpec().rank;
        const std::int64_t microBatch = round * count + index;
        model.write(trainer, trainer.steps(), microBatch % model.microBatches);
        trainer.write("weight", std::array{microBatch < model.microBatches ? static_cast<float>(count) : 0});
    }

    /// Returns each step's loss, norm and rate.
    Numbers train(Trainer& trainer, std::int64_t until = Regression::steps) const {
        Numbers results;
        while (trainer.steps() < until) {
            write(trainer, 0);
            for (std::int64_t round = 1; round * trainer.context().getSpec().rank.count < model.microBatches; ++round) {
                trainer.accumulate();
                write(trainer, round);
            }
            const StepResult step = trainer.result(trainer.step());
            results.insert(results.end(), {step.loss, step.gradientNorm, step.learningRate});
        }
        return results;
    }

    void checkAsPyTorch(const Tensors& weights, const std::string& name) const {
        CHECK(weights.size() == 6);
        for (const auto& [weight, values] : weights)
            checkClose(values, valuesOf(model.file, std::string{name}.append(".").append(weight)), 2e-5);
    }

    Regression model;
};

struct Run {
    Numbers results;
    Tensors weights;

    bool operator==(const Run&) const = default;
};

/// Weights that are joined, transposed, and sliced along either axis, in two types and of awkward sizes.
Value lossOfLayouts(Graph& graph) {
    const auto sliceOf = [](const char* name, std::int64_t rows, const Slice& slice) {
        return WeightOptions{.parts = {{name, rows, slice}}};
    };
    const Slice columns{{5, 2, 7}, 1, 1};
    const std::array weights{
        graph.weight("ab", DType::F32, {9, 5}, {.parts = {{"a", 2}, {"b", 7}}}),
        graph.weight("cd", DType::BF16, {11, 13}, {.parts = {{"c", 8}, {"d", 3}}, .transposed = true}),
        graph.weight("even", DType::BF16, {6, 5}, sliceOf("e", 6, {{3, 2, 2, 5}, 1, 0})),
        graph.weight("odd", DType::F32, {6, 5}, sliceOf("e", 6, {{3, 2, 2, 5}, 1, 1})),
        graph.weight("right", DType::F32, {7, 5}, {.parts = {{"f", 7, columns}}, .transposed = true}),
        graph.weight("one", DType::BF16, {1})};
    std::vector<Value> all;
    for (const Value& weight : weights) all.push_back(reshape(cast(weight, DType::F32), {weight.shape().elements()}));
    return reduce(unary(concatenate(all, 0) * 50.0, Unary::Sin), Reduction::Sum);
}

}  // namespace

TEST_CASE("Ranks follow PyTorch at the same global batch, in the bytes that they planned", "[training][ranks]") {
    const int ranks = GENERATE(2, 3, 4);
    const std::string name = GENERATE("adamw", "cosine", "momentum", "sgd");
    const SharedRegression shared{{.microBatches = GENERATE(2, 8)}};
    const TrainerOptions options{.optimizer = Regression::optimizerOf(name),
                                 .accumulates = shared.model.microBatches > ranks,
                                 .bucketBytes = GENERATE(1U, 300U, 1U << 20)};
    CAPTURE(ranks, name, shared.model.microBatches, options.bucketBytes);
    std::vector<MemoryUse> bound(ranks);
    std::vector<MemoryUse> used(ranks);
    std::vector<TrainingFootprint> planned(ranks);
    const std::vector<Run> runs = onCpuRanks(ranks, [&](IExecutionContext& context) {
        const int rank = context.getSpec().rank.index;
        planned[rank] = Trainer::footprint(context.getSpec(), shared, options);
        Trainer trainer{context, shared, shared.model.file, options};
        bound[rank] = context.getMemoryUse();
        Run run{shared.train(trainer), valuesOf(*trainer.trainedWeights())};
        used[rank] = context.getMemoryUse();
        return run;
    });
    checkClose(runs[0].results, valuesOf(shared.model.file, name + ".results"), 2e-5);
    shared.checkAsPyTorch(runs[0].weights, name);
    for (int rank = 0; rank < ranks; ++rank) {
        CHECK(runs[rank] == runs[0]);
        CHECK(planned[rank] == planned[0]);
        CHECK(used[rank].deviceBytes == planned[rank].whole.total());
        CHECK(used[rank].peakDeviceBytes == planned[rank].whole.peak());
        CHECK(used[rank].allocations == bound[rank].allocations);
    }
}

// For real NCCL: mpiexec -n 2 keel-tests '[launched-training]'
TEST_CASE("A launched rank trains as PyTorch does", "[.][launched-training]") {
    const auto context = joinRanks("");
    for (const std::int64_t microBatches : {2, 4}) {
        const SharedRegression shared{{.microBatches = microBatches}};
        const TrainerOptions options{
            .optimizer = Regression::optimizerOf("cosine"), .accumulates = microBatches > 2, .bucketBytes = 1};
        Trainer trainer{*context, shared, shared.model.file, options};
        checkClose(shared.train(trainer), valuesOf(shared.model.file, "cosine.results"), 2e-5);
        shared.checkAsPyTorch(valuesOf(*trainer.trainedWeights()), "cosine");
    }
    const auto lone = contextOn(context->getDeviceId());
    Trainer alone{*lone, lossOfLayouts, RandomWeights{}};
    Trainer together{*context, lossOfLayouts, RandomWeights{}, {.bucketBytes = 200}};
    for (int step = 0; step < 3; ++step)
        CHECK(together.result(together.step()).loss == alone.result(alone.step()).loss);
    CHECK(valuesOf(*together.trainedWeights()) == valuesOf(*alone.trainedWeights()));
}

TEST_CASE("Ranks repeat their bits, and drop what a lone rank drops", "[training][ranks]") {
    const SharedRegression shared{{.type = GENERATE(DType::F32, DType::BF16), .microBatches = 2, .dropoutRate = 0.25F}};
    const auto train = [&](int ranks, TrainerOptions options) {
        options.optimizer = Regression::optimizerOf("sgd");
        return onCpuRanks(ranks, [&](IExecutionContext& context) {
            Trainer trainer{context, shared, shared.model.file, options};
            return Run{shared.train(trainer), valuesOf(*trainer.storedWeights())};
        })[0];
    };
    const Run expected = train(2, {});
    CHECK(train(2, {.placement = Placement::Guarded, .bucketBytes = 100}).weights == expected.weights);
    CHECK(train(2, {.accumulates = true, .recomputed = {"hidden", "dropout", "norm"}}) == expected);
    checkClose(train(1, {.accumulates = true}).results, expected.results, 1e-5);
}

TEST_CASE("What is not finite on one rank skips the step on all, and they validate together", "[training][ranks]") {
    const SharedRegression shared{{.microBatches = 4}};
    const TrainerOptions options{.optimizer = Regression::optimizerOf("adamw"), .validates = true};
    const std::vector<Run> runs = onCpuRanks(4, [&](IExecutionContext& context) {
        Trainer trainer{context, shared, shared.model.file, options};
        shared.write(trainer, 0);
        const float before = trainer.validate();
        if (context.getSpec().rank.index == 2) trainer.write("x", std::vector(12, INFINITY));
        return Run{{before, trainer.result(trainer.step()).skipped ? 1.0 : 0.0}, valuesOf(*trainer.storedWeights())};
    });
    for (const Run& run : runs) {
        checkClose(run.results, {valuesOf(shared.model.file, "adamw.results")[0], 1}, 2e-5);
        for (const auto& [name, values] : run.weights) CHECK(values == valuesOf(shared.model.file, name));
    }
}

TEST_CASE("Running statistics are the mean of the ranks', and a skipped step leaves them", "[training][ranks]") {
    const auto loss = [](Graph& graph) {
        return reduce(batchNorm(graph.input("x", DType::F32, {2, 1}), {"norm", 1e-5F, 0.5F}), Reduction::Sum) *
               graph.input("weight", DType::F32, {1});
    };
    const std::vector<Tensors> found = onCpuRanks(3, [&](IExecutionContext& context) {
        const auto rank = static_cast<float>(context.getSpec().rank.index);
        Trainer trainer{context, loss, RandomWeights{}};
        trainer.write("x", std::array{0.0F, 6 * rank});
        for (const float weight : {1.0F, rank == 1 ? NAN : 1}) {
            trainer.write("weight", std::array{weight});
            trainer.step();
        }
        return valuesOf(*trainer.trainedWeights());
    });
    for (const Tensors& tensors : found) {
        checkClose(tensors.at("norm.running_mean"), {0.5 * (0 + 3 + 6) / 3}, 1e-6);
        checkClose(tensors.at("norm.running_var"), {0.5 + 0.5 * (0 + 18 + 72) / 3}, 1e-5);
    }
}

TEST_CASE("A run resumes from a lone rank on 2, then 3, then 1, and ends where PyTorch does", "[training][ranks]") {
    const SharedRegression shared{{.microBatches = 4}};
    const TemporaryFolder folder;
    std::filesystem::copy(sourcePath("Tests/Data/Training/checkpoint-v1.safetensors"), folder / "checkpoint");
    for (const int ranks : {2, 3, 1}) {
        const TrainingCheckpoint checkpoint{folder / "checkpoint"};
        forEachRank(*cpuRanks(ranks), [&](IExecutionContext& context) {
            const TrainerOptions options{.optimizer = Regression::optimizerOf("cosine"), .accumulates = true};
            Trainer trainer{context, shared, shared.model.file, options, checkpoint};
            shared.train(trainer, trainer.steps() + 2);
            trainer.save(folder / "checkpoint");
            trainer.saveWeights(folder / "weights");
        });
    }
    shared.checkAsPyTorch(valuesOf(SafeTensors{folder / "weights"}), "cosine");
}

TEST_CASE("Ranks save the bytes that a lone rank does, however weights are laid out", "[training][ranks]") {
    const auto large = [](Graph& graph) {
        const Value w = graph.weight("w", DType::BF16, {1031, 2053}, {.transposed = true});
        return reduce(w, Reduction::Sum, {.fp32Output = true}) +
               reduce(graph.weight("v", DType::F32, {2'100'001}), Reduction::Sum);
    };
    const bool isLarge = GENERATE(false, true);
    const LossBuilder loss = isLarge ? LossBuilder{large} : LossBuilder{lossOfLayouts};
    const TrainerOptions options{.optimizer = {.algorithm = isLarge ? Algorithm::Sgd : Algorithm::AdamW},
                                 .bucketBytes = 200};
    const TemporaryFolder folder;
    // Each rank has the same gradients, so their mean over two or four is exact.
    const auto step = [&](int ranks, const char* from, const char* to) {
        const auto checkpoint = from != nullptr ? std::optional{TrainingCheckpoint{folder / from}} : std::nullopt;
        forEachRank(*cpuRanks(ranks), [&](IExecutionContext& context) {
            Trainer trainer{context, loss, RandomWeights{}, options, checkpoint};
            if (ranks != 3) trainer.step();
            trainer.save(folder / to, "notes");
        });
        return readFile(folder / to);
    };
    const std::string first = step(1, nullptr, "first");
    CHECK((step(3, "first", "copy") == first));
    if (isLarge) return;
    CHECK((step(2, nullptr, "copy") == first));
    CHECK((step(2, "first", "copy") == step(1, "first", "second")));
}

TEST_CASE("A save that fails does so on every rank, and loses nothing", "[training][ranks]") {
    const SharedRegression shared{{.microBatches = 2}};
    const TemporaryFolder folder;
    const auto group = cpuRanks(2);
    std::array<std::optional<Trainer>, 2> trainers;
    std::array<std::string, 2> errors;
    const auto onEach = [&](const std::function<void(Trainer&)>& work) {
        forEachRank(*group, [&](IExecutionContext& context) {
            const int rank = context.getSpec().rank.index;
            const TrainerOptions options{.optimizer = Regression::optimizerOf("adamw")};
            if (!trainers[rank]) trainers[rank].emplace(context, shared, shared.model.file, options);
            try {
                work(*trainers[rank]);
            } catch (const std::runtime_error& error) {
                errors[rank] = error.what();
            }
        });
    };
    const auto save = [&](Trainer& trainer) { trainer.save(folder / "checkpoint"); };
    onEach(save);
    const std::string earlier = readFile(folder / "checkpoint");
    const auto checkNothingLost = [&](const char* words) {
        CHECK_THAT(errors[0], Catch::Matchers::ContainsSubstring(words));
        CHECK((readFile(folder / "checkpoint") == earlier));
        CHECK(std::distance(std::filesystem::directory_iterator{folder.path()}, {}) == 1);
    };
    {
        const FileSizeLimit limit{earlier.size() * 3 / 4};
        onEach(save);
    }
    checkNothingLost("checkpoint: cannot be written");
    CHECK(errors[1] == errors[0]);

    onEach([&](Trainer& trainer) {
        shared.train(trainer);
        trainer.context().getSpec().rank.isFirst() ? save(trainer)
                                                   : communicatorOf(trainer.context()).abort("no power");
    });
    checkNothingLost("no power");
}

TEST_CASE("Ranks that differ say how, before they allocate", "[training][ranks]") {
    const auto check = [](const Regression& second, const TrainerOptions& options, const WeightsView& weights,
                          const char* words) {
        const Regression model;
        const auto group = cpuRanks(2);
        const auto start = [&](IExecutionContext& context) {
            const bool isFirst = context.getSpec().rank.isFirst();
            const Trainer trainer{context, isFirst ? model : second, isFirst ? model.file : weights,
                                  isFirst ? TrainerOptions{} : options};
        };
        const std::size_t allocations = group->getMemoryUse().allocations;
        CHECK_REFUSED(forEachRank(*group, start), std::invalid_argument, words);
        CHECK(group->getMemoryUse().allocations == allocations);
    };
    const Regression model;
    check(model, {.optimizer = {.learningRate = 0.5}}, model.file, "the learning rate 0.5");
    check({.type = DType::BF16}, {}, model.file, "a bucket of ");
    check(model, {}, RandomWeights{}, "with the checksum");
}

TEST_CASE("No rank gets a trainer if one runs out of memory", "[training][ranks]") {
    const Regression model;
    const auto start = [&](IExecutionContext& context) {
        if (context.getSpec().rank.index == 1) {
            const auto full = std::make_shared<detail::MemoryCap>(context.getMemoryUse().deviceBytes);
            detail::internalsOf(context).capMemory({full, full});
        }
        try {
            const Trainer trainer{context, model, model.file};
            return std::string{};
        } catch (const RankFailed& error) {
            return std::string{error.what()};
        } catch (const OutOfMemory&) {
            return std::string{"its own"};
        }
    };
    const std::vector<std::string> errors = onCpuRanks(3, start);
    CHECK(errors[1] == "its own");
    for (const int rank : {0, 2}) CHECK_THAT(errors[rank], Catch::Matchers::ContainsSubstring("rank 1 failed"));
}

TEST_CASE("Readers that are sharded by rank give a step each file once", "[training][ranks]") {
    const TemporaryFolder folder;
    for (const char* const name : {"a", "b", "c", "d", "e", "f"}) {
        std::filesystem::create_directory(folder / name);
        writeFile(folder / name / "image.jpg", name);
    }
    const auto loss = [](Graph& graph) {
        return reduce(graph.input("x", DType::F32, {2}) * graph.weight("w", DType::F32, {1}), Reduction::Sum);
    };
    const auto norms = onCpuRanks(3, [&](IExecutionContext& context) {
        const auto [index, count] = context.getSpec().rank;
        PipelineGraph graph;
        const OperatorArguments shard{{"file_root", folder.path().string()},
                                      {"random_shuffle", true},
                                      {"shard_id", index},
                                      {"num_shards", count}};
        graph.output(graph.add<2>("readers__File", {}, shard)[1]);
        Pipeline pipeline{graph, {.batchSize = 2, .threads = 1, .seed = 1 + index}};
        pipeline.prefetch();
        const PipelineOutputs labels = pipeline.next();
        const auto bitOf = [&](int i) { return static_cast<float>(count << *labels[0][i].as<std::int32_t>()); };
        Trainer trainer{context, loss, RandomWeights{}};
        trainer.write("x", std::array{bitOf(0), bitOf(1)});
        return trainer.result(trainer.step()).gradientNorm;
    });
    CHECK(norms[0] == 0b111111);
}

TEST_CASE("Whole gradients do not outlive their buckets", "[training][ranks]") {
    const auto tower = [](Graph& graph) {
        Value x = graph.input("x", DType::BF16, {16, 1024});
        for (int i = 0; i < 32; ++i) x = linear(x, "layers." + std::to_string(i), {.features = 1024, .bias = false});
        return reduce(x, Reduction::Mean, {.fp32Output = true});
    };
    constexpr std::size_t layer = 1 << 20;
    DeviceSpec card = DeviceSpec::named("h100");
    card.rank = {5, 8};
    const TrainingFootprint bytes =
        Trainer::footprint(card, tower, {.accumulates = GENERATE(false, true), .bucketBytes = 1});
    CHECK(bytes.weights == 32 * layer * 2);
    CHECK(bytes.gradients == 32 * layer * 4 / 8);
    CHECK(bytes.optimizer / layer == 32 * 12 / 8);
    CHECK(bytes.activations - card.workspaceBytes < 5 * layer * 4);
}
