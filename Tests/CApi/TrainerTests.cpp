// Training through keel.h, against what Scripts/Fixtures/make_optimizers.py had PyTorch do.

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "CApi/Handles.h"
#include "Training/Regression.h"

using namespace keel;
using namespace keel::test;

namespace {

using TrainerHandle = Handle<KeelTrainer, keelTrainerDestroy>;

constexpr const char* cosine =
    R"({"learning_rate": 0.02, "weight_decay": 0.3, "decays_vectors": false, "clip_norm": 1.5,
    "beta1": 0.8, "beta2": 0.95, "epsilon": 1e-3, "schedule": "cosine", "warmup_steps": 3, "total_steps": 12,
    "accumulates": true, "validates": true})";

/// It trains on half of a batch at a time, and validates on a whole one.
KeelStatus buildRegression(KeelNetworkGraph* graph, std::int32_t training, KeelValue* loss, void* /*user*/) {
    const auto input = [&](const char* name, std::int64_t width) {
        const std::int64_t shape[]{training != 0 ? Regression::rows / 2 : Regression::rows, width};
        KeelValue value = 0;
        CHECK(keelNetworkGraphAddInput(graph, name, KEEL_FP32, shape, 2, &value) == KEEL_OK);
        return value;
    };
    const auto add = [&](const char* operation, const char* name, std::vector<KeelValue> inputs, const char* options) {
        CHECK(keelNetworkGraphAddOperation(graph, operation, name, inputs.data(), inputs.size(), options, loss, 1) ==
              KEEL_OK);
    };
    const float terms = Regression::rows * 3;
    KeelValue divisor = 0;
    CHECK(keelNetworkGraphAddConstant(graph, "terms", KEEL_FP32, nullptr, 0, &terms, sizeof terms, &divisor) ==
          KEEL_OK);
    add("linear", "hidden", {input("x", 6)}, R"({"features": 12, "activation": "gelu"})");
    add("layer_norm", "norm", {*loss}, nullptr);
    add("linear", "head", {*loss}, R"({"features": 3})");
    add("squared_error", nullptr, {*loss, input("y", 3), divisor}, nullptr);
    return keelNetworkGraphAddOutput(graph, "loss", *loss);
}

}  // namespace

TEMPLATE_TEST_CASE("A trainer from C follows PyTorch, across a checkpoint", "[capi][training]", Cpu, Cuda) {
    const auto context = contextOn(TestType::id);
    const Regression model;
    const Numbers expected = valuesOf(model.file, "cosine.results");
    const TemporaryFolder folder;
    const std::string target = toString(TestType::id);
    const std::string weights = model.file.origin();
    const std::string checkpoint = folder / "checkpoint";
    KeelTraining training{.size = sizeof(KeelTraining),
                          .build = buildRegression,
                          .options = cosine,
                          .target = target.c_str(),
                          .threads = 1,
                          .weights = weights.c_str()};
    TrainerHandle trainer;
    REQUIRE_OK(keelTrainerCreate(&training, trainer.reset()));

    // The inputs come from the host, and the targets from the device.
    const Buffer memory = context->allocate(Regression::rows * 3 * sizeof(float));
    const auto write = [&](std::int64_t first, std::size_t rows) {
        std::vector<std::byte> x(rows * 6 * sizeof(float));
        std::vector<std::byte> y(x.size() / 2);
        model.file.read("x", first * x.size() / rows, x);
        model.file.read("y", first * y.size() / rows, y);
        context->upload(memory.data(), y);
        context->synchronize();
        REQUIRE_OK(keelTrainerWrite(trainer, "x", x.data(), x.size()));
        REQUIRE_OK(keelTrainerWriteFromDevice(trainer, "y", memory.data(), y.size(), nullptr));
    };
    Numbers found;
    for (std::int64_t step = 0; step < Regression::steps;) {
        double validated = 0;
        float read = 0;
        write(step * 8, 8);
        REQUIRE_OK(keelTrainerValidate(trainer, &validated));
        REQUIRE_OK(keelTrainerRead(trainer, "loss", &read, sizeof read));
        checkClose({validated, read}, Numbers(2, expected[3 * step]), 2e-5);

        write(step * 8, 4);
        REQUIRE_OK(keelTrainerAccumulate(trainer));
        write(step * 8 + 4, 4);
        REQUIRE_OK(keelTrainerStep(trainer, nullptr));
        KeelStepResult result = KEEL_INIT(KeelStepResult);
        REQUIRE_OK(keelTrainerGetResult(trainer, step, &result));
        found.insert(found.end(), {result.loss, result.gradientNorm, result.learningRate});
        if (step == 4) {
            REQUIRE_OK(keelTrainerSave(trainer, checkpoint.c_str(), "a\0b", 3));
            training.checkpoint = checkpoint.c_str();
            REQUIRE_OK(keelTrainerCreate(&training, trainer.reset()));
        }
        REQUIRE_OK(keelTrainerGetSteps(trainer, &step));
    }
    checkClose(found, expected, 2e-5);

    Returned<void> notes;
    REQUIRE_OK(keelTrainerGetNotes(trainer, &notes.data, &notes.size));
    CHECK(notes.text() == std::string{"a\0b", 3});
    REQUIRE_OK(keelTrainerSaveWeights(trainer, (folder / "weights").c_str(), 0));
    checkClose(valuesOf(SafeTensors{folder / "weights"}, "head.weight"), valuesOf(model.file, "cosine.head.weight"),
               2e-5);
    CHECK_FAILS(keelTrainerWriteFromDevice(trainer, "y", memory.data(), 4, nullptr), KEEL_INVALID_ARGUMENT,
                "48 bytes, not 4");
}

TEST_CASE("C gets a training footprint for any card, and its mistakes by name", "[capi][training]") {
    KeelTraining training{.size = sizeof(KeelTraining), .build = buildRegression, .target = "h100"};
    KeelTrainingFootprint footprint = KEEL_INIT(KeelTrainingFootprint);
    REQUIRE_OK(keelTrainingFootprint(&training, &footprint));
    CHECK(footprint.parameters == 147);
    CHECK(footprint.fits == 1);
    CHECK(footprint.total == footprint.weights + footprint.gradients + footprint.optimizer + footprint.activations);

    TrainerHandle trainer;
    CHECK_FAILS(keelTrainerCreate(&training, trainer.reset()), KEEL_INVALID_ARGUMENT, "only gives a footprint");
    CHECK_FAILS(keelTrainerCreate(nullptr, trainer.reset()), KEEL_INVALID_ARGUMENT, "'training' is null");
    CHECK_FAILS(keelTrainerStep(nullptr, nullptr), KEEL_INVALID_ARGUMENT, "'trainer' is null");
    training.options = "{";
    CHECK_FAILS(keelTrainingFootprint(&training, &footprint), KEEL_INVALID_ARGUMENT, "the trainer's options");
    training.options = nullptr;
    training.build = [](KeelNetworkGraph* graph, std::int32_t, KeelValue* loss, void*) {
        return keelNetworkGraphAddOperation(graph, "exp", nullptr, nullptr, 0, nullptr, loss, 1);
    };
    CHECK_FAILS(keelTrainingFootprint(&training, &footprint), KEEL_INVALID_ARGUMENT, "'exp' needs an input");
    training.build = nullptr;
    CHECK_FAILS(keelTrainingFootprint(&training, &footprint), KEEL_INVALID_ARGUMENT, "'build' is null");
}

TEST_CASE("A trainer from C is planned for ranks, each of which must be a process", "[capi][training][ranks]") {
    const auto group = KEEL_INIT(KeelGroupOptions);
    KeelTraining training{.size = sizeof(KeelTraining), .build = buildRegression, .target = "h100", .group = &group};
    auto alone = KEEL_INIT(KeelTrainingFootprint);
    auto shared = alone;
    REQUIRE_OK(keelTrainingFootprint(&training, &alone));
    REQUIRE_OK(keelTrainingRankFootprint(&training, 4, &shared));
    CHECK(shared.weights == alone.weights);
    CHECK(shared.optimizer < alone.optimizer / 2);
    CHECK_FAILS(keelTrainingRankFootprint(&training, 0, &shared), KEEL_INVALID_ARGUMENT, "ranks, found 0");

    training.target = "cpu,cpu";
    TrainerHandle trainer;
    CHECK_FAILS(keelTrainerCreate(&training, trainer.reset()), KEEL_INVALID_ARGUMENT, "give each a process");
}
