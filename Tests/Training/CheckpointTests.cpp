#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <iterator>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "Support/FileSizeLimit.h"
#include "Support/Syncs.h"
#include "Training/Regression.h"

using namespace keel;
using namespace keel::test;

namespace {

std::filesystem::path firstVersion() {
    return sourcePath("Tests/Data/Training/checkpoint-v1.safetensors");
}

/// The stored matrices "a" and "b" of [2, 3], held in one of several ways.
LossBuilder lossOfLayout(std::string_view layout) {
    return [layout](Graph& graph) {
        const auto weight = [&](const char* name, const TensorShape& shape, const WeightOptions& options = {}) {
            return graph.weight(name, DType::F32, shape, options);
        };
        const auto half = [&](const char* name, std::int64_t row) {
            return weight(name, {1, 3}, {.parts = {{"a", 1, Slice{{2, 3}, 0, row}}}});
        };
        std::vector<Value> rows;
        if (layout == "apart") rows = {weight("a", {2, 3}), weight("b", {2, 3})};
        if (layout == "joined") rows = {weight("ab", {4, 3}, {.parts = {{"a", 2}, {"b", 2}}})};
        if (layout == "sliced and transposed") {
            rows = {half("top", 0), half("bottom", 1), transpose(weight("b", {3, 2}, {.transposed = true}), {1, 0})};
        }
        const Value all = concatenate(rows, 0);
        return reduce(all * all, Reduction::Sum);
    };
}

}  // namespace

TEMPLATE_TEST_CASE("Resuming gives the bits of an uninterrupted run", "[training]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const Regression model{.type = GENERATE(DType::F32, DType::BF16), .microBatches = 2, .dropoutRate = 0.2F};
    const TrainerOptions options{
        .optimizer = Regression::optimizerOf(GENERATE("cosine", "momentum", "sgd")),
        .policy = [](std::string_view name) { return ParameterPolicy{.frozen = name == "norm.bias"}; },
        .accumulates = true,
        .seed = UINT64_MAX};
    const std::string notes{"any\0bytes\xff", 10};
    const TemporaryFolder folder;
    Trainer whole{*context, model, model.file, options};
    model.train(whole, 5);
    whole.save(folder / "half", notes);
    const std::vector<StepResult> expected = model.train(whole);
    whole.save(folder / "whole");
    CHECK_FALSE(SafeTensors{folder / "half"}.contains("norm.bias"));

    const TrainingCheckpoint checkpoint{folder / "half"};
    CHECK(checkpoint.steps() == 5);
    CHECK(checkpoint.notes() == notes);
    Trainer resumed{*context, model, model.file, options, checkpoint};
    CHECK(model.train(resumed) == expected);
    resumed.save(folder / "half");
    CHECK((readFile(folder / "half") == readFile(folder / "whole")));
}

TEMPLATE_TEST_CASE("A checkpoint of version 1 resumes, and ends where PyTorch does", "[training]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const TrainingCheckpoint checkpoint{firstVersion()};
    CHECK(checkpoint.steps() == 6);
    CHECK(checkpoint.notes() == "half way");
    const Regression model;
    Trainer trainer{*context, model, model.file, {.optimizer = Regression::optimizerOf("cosine")}, checkpoint};
    model.train(trainer);
    model.checkEndsAsPyTorch(trainer, "cosine");
}

TEMPLATE_TEST_CASE("A checkpoint does not depend on how weights are laid out", "[training]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const TemporaryFolder folder;
    Trainer whole{*context, lossOfLayout("apart"), RandomWeights{}};
    std::optional<TrainingCheckpoint> checkpoint;
    for (const char* const layout : {"joined", "sliced and transposed", "apart", "sliced and transposed", "joined"}) {
        const auto own = contextOn(TestType::id);
        Trainer trainer{*own, lossOfLayout(layout), RandomWeights{}, {}, checkpoint};
        trainer.step();
        whole.step();
        CHECK(valuesOf(*trainer.trainedWeights()) == valuesOf(*whole.trainedWeights()));
        trainer.save(folder / "checkpoint");
        checkpoint.emplace(folder / "checkpoint");
    }
}

TEMPLATE_TEST_CASE("A tensor is drawn, saved and resumed in several pieces", "[training]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const auto loss = [](Graph& graph) {
        const Value w = graph.weight("w", DType::BF16, {1031, 2053}, {.transposed = true});
        return reduce(w * w, Reduction::Sum, {.fp32Output = true});
    };
    const TrainerOptions options{.optimizer = {.algorithm = Algorithm::Sgd, .learningRate = 0.1}};
    const TemporaryFolder folder;
    Trainer whole{*context, loss, RandomWeights{}, options};
    whole.step();
    whole.save(folder / "checkpoint");
    Trainer resumed{*context, loss, RandomWeights{}, options, TrainingCheckpoint{folder / "checkpoint"}};
    CHECK(resumed.result(resumed.step()) == whole.result(whole.step()));
    CHECK((resumed.read<std::int16_t>("w") == whole.read<std::int16_t>("w")));
}

TEST_CASE("A checkpoint keeps the loss's own state", "[training]") {
    CpuExecutionContext context{Cpu::id, 1};
    const auto loss = [](Graph& graph) {
        graph.state("memory", DType::I32, {2});
        return -graph.weight("w", DType::F32, {1});
    };
    const TemporaryFolder folder;
    Trainer trainer{context, loss, RandomWeights{}};
    trainer.write("memory", std::vector{4, 5});
    trainer.save(folder / "checkpoint");
    const Trainer resumed{context, loss, RandomWeights{}, {}, TrainingCheckpoint{folder / "checkpoint"}};
    CHECK(resumed.read<int>("memory") == std::vector{4, 5});
}

TEST_CASE("A checkpoint of another run is refused by name", "[training]") {
    CpuExecutionContext context{Cpu::id, 1};
    const Regression model;
    const TrainingCheckpoint checkpoint{firstVersion()};
    const auto check = [&](const LossBuilder& loss, const TrainerOptions& options, const char* words) {
        CHECK_REFUSED((Trainer{context, loss, RandomWeights{}, options, checkpoint}), std::runtime_error, words);
    };
    const TrainerOptions frozen{
        .policy = [](std::string_view name) { return ParameterPolicy{.frozen = name == "head.bias"}; }};
    check(model, {.optimizer = {.algorithm = Algorithm::Sgd}}, "of the optimizer 'AdamW', and this run's is 'SGD'");
    check(model, {.seed = 3}, "with the seed 0, and this run's is 3");
    check(model, frozen, "another model: it has 'head.bias'");
    check(lossOfLayout("apart"), {}, "another model: it lacks 'a'");
    check(Regression{.width = 16}, {}, "another model: its 'head.weight' is [3, 12], and this run's is [3, 16]");

    const TemporaryFolder folder;
    Trainer{context, model, model.file, frozen}.save(folder / "checkpoint");
    HostWeights otherBase{model.file};
    otherBase.remove("head.bias");
    otherBase.add("head.bias", DType::F32, {3}, Numbers{1, 2, 3});
    CHECK_REFUSED((Trainer{context, model, otherBase, frozen, TrainingCheckpoint{folder / "checkpoint"}}),
                  std::runtime_error, "the weights that it left frozen are not this run's");
}

TEST_CASE("A damaged or newer checkpoint is refused by name", "[training]") {
    const TemporaryFolder folder;
    const std::string intact = readFile(firstVersion());
    const auto open = [&](const std::string& bytes) {
        writeFile(folder / "checkpoint", bytes);
        return TrainingCheckpoint{folder / "checkpoint"};
    };
    const auto replaced = [&](std::string_view from, std::string_view to) {
        return std::string{intact}.replace(intact.find(from), from.size(), to);
    };
    CHECK_REFUSED(open(replaced(R"("version": 1)", R"("version": 4)")), std::runtime_error, "checkpoint of version 4");
    CHECK_REFUSED(open(replaced(R"("steps": 6)", R"("steps": 7)")), std::runtime_error, "is damaged");
    CHECK_REFUSED(open(replaced("[3,12]", "[12,3]")), std::runtime_error, "is damaged");
    CHECK_REFUSED(open(readFile(Regression{}.file.origin())), std::runtime_error, "is not a training checkpoint");
    CHECK_THROWS_WITH(open(intact.substr(0, intact.size() - 1)), !Catch::Matchers::ContainsSubstring("download"));
    CHECK_REFUSED(TrainingCheckpoint{folder.path()}, std::runtime_error, "is a folder");
    CHECK_REFUSED(TrainingCheckpoint{folder / "absent"}, std::runtime_error, "absent");

    // What comes before the first tensor's name is the file's own metadata, which means nothing to a run.
    for (std::size_t at = intact.find("head.bias"); at < intact.size(); at += 7) {
        CAPTURE(at);
        std::string flipped = intact;
        flipped[at] = static_cast<char>(flipped[at] ^ 1 << at % 8);
        CHECK_REFUSED(open(flipped), std::runtime_error, "checkpoint");
        if (at % 5 == 0) CHECK_REFUSED(open(intact.substr(0, at)), std::runtime_error, "checkpoint");
    }
}

TEMPLATE_TEST_CASE("A full disk loses no earlier checkpoint, and training goes on", "[training]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const Regression model{.microBatches = 2};
    const TemporaryFolder folder;
    Trainer trainer{*context, model, model.file, {.optimizer = Regression::optimizerOf("adamw"), .accumulates = true}};
    trainer.save(folder / "checkpoint");
    const std::string earlier = readFile(folder / "checkpoint");
    model.train(trainer, 1);
    for (const std::size_t room : {std::size_t{0}, earlier.size() / 4, earlier.size() * 3 / 4, earlier.size() - 1}) {
        const auto save = [&] {
            const FileSizeLimit limit{room};
            trainer.save(folder / "checkpoint");
        };
        CHECK_REFUSED(save(), std::runtime_error, "checkpoint: cannot be written");
        CHECK((readFile(folder / "checkpoint") == earlier));
        CHECK(std::distance(std::filesystem::directory_iterator{folder.path()}, {}) == 1);
    }
    model.train(trainer);
    model.checkEndsAsPyTorch(trainer, "adamw");

    trainer.accumulate();
    CHECK_REFUSED(trainer.save(folder / "checkpoint"), std::invalid_argument, "saved between steps");
}

TEST_CASE("Every byte of the frozen weights counts for a resume", "[training]") {
    CpuExecutionContext context{Cpu::id, 1};
    constexpr std::int64_t count = 300'001;
    const auto loss = [](Graph& graph) {
        return reduce(graph.weight("base", DType::F32, {count}) * graph.weight("w", DType::F32, {1}), Reduction::Sum);
    };
    const TrainerOptions options{
        .policy = [](std::string_view name) { return ParameterPolicy{.frozen = name == "base"}; },
        .isNew = [](std::string_view) { return true; }};
    const auto baseWithOneAt = [](std::int64_t index) {
        Numbers values(count);
        values[index] = 1;
        HostWeights weights;
        weights.add("base", DType::F32, {count}, values);
        return weights;
    };
    const TemporaryFolder folder;
    Trainer{context, loss, baseWithOneAt(count - 1), options}.save(folder / "checkpoint");
    const TrainingCheckpoint checkpoint{folder / "checkpoint"};
    CHECK_NOTHROW(Trainer{context, loss, baseWithOneAt(count - 1), options, checkpoint});
    CHECK_REFUSED((Trainer{context, loss, baseWithOneAt(count - 2), options, checkpoint}), std::runtime_error,
                  "left frozen are not this run's");
}

TEST_CASE("Over a quantized folder, checkpoints of versions 2 and 3 resume, on those weights alone", "[training]") {
    const auto context = contextOn(Cpu::id);
    const std::filesystem::path folder = sourcePath("Tests/Data/Quantized/awq");
    const std::string version = GENERATE("2", "3");
    const TrainingCheckpoint checkpoint{sourcePath("Tests/Data/Training/quantized-v" + version + ".safetensors")};
    const auto resume = [&](const WeightSource& weights) {
        const ModelTrainerOptions options{.chunk = 16, .loraRank = 1, .loraLayers = {"k_proj"}};
        return ModelTrainer{*context, ModelConfig::read(folder), weights, options, checkpoint}.trainer().steps();
    };
    HostWeights weights{SafeTensors{folder}};
    CHECK(resume(weights) == 1);

    const std::string name = "model.layers.0.mlp.up_proj.scales";
    const auto [type, shape, byteFormat] = weights.describe(name);
    Numbers scales = valuesOf(weights, name);
    scales.back() *= 2;
    weights.remove(name);
    weights.add(name, type, shape, scales);
    CHECK_REFUSED(resume(weights), std::runtime_error, "left frozen are not this run's");
}

TEST_CASE("A trainer never replaces a file of the weights that it began with", "[training]") {
    const auto context = contextOn(Cpu::id);
    const Regression model;
    const TemporaryFolder folder;
    std::filesystem::create_directory_symlink(folder.path(), folder / "link");
    std::vector<std::string> files{"model.safetensors"};
    if (GENERATE(false, true)) {
        files = {"shard.safetensors", "model.safetensors.index.json"};
        writeFile(folder / files[1], R"({"weight_map": {"head.bias": "shard.safetensors"}})");
    }
    SafeTensors::write(folder / files[0], model.file);
    const Trainer trainer{*context, model, SafeTensors{folder.path()}};
    for (const std::string& file : files) {
        for (const std::filesystem::path& path : {folder / file, folder / "link" / file}) {
            CHECK_REFUSED(trainer.save(path), std::invalid_argument, "that this run began with");
            CHECK_REFUSED(trainer.saveWeights(path), std::invalid_argument, "that this run began with");
        }
    }
    CHECK(SafeTensors{folder.path()}.names() == model.file.names());
    trainer.saveWeights(folder / "tuned.safetensors");
    CHECK(valuesOf(SafeTensors{folder / "tuned.safetensors"}) == valuesOf(*trainer.storedWeights()));
}

TEST_CASE("A checkpoint is synced before it is renamed, and its folder afterwards", "[training]") {
    const auto context = contextOn(Cpu::id);
    const Regression model;
    const TemporaryFolder folder;
    const Trainer trainer{*context, model, model.file};
    std::vector<std::string> synced;
    onSync = [&](const std::filesystem::path& path) {
        synced.push_back((equivalent(path, folder.path()) ? "the folder" : path.extension().string()) +
                         (exists(folder / "checkpoint") ? " after" : " before"));
    };
    CHECK_NOTHROW(trainer.save(folder / "checkpoint"));
    onSync = {};
    CHECK(synced == std::vector<std::string>{".partial before", "the folder after"});
}
