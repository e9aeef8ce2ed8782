// Fine-tuning through keel.h, against the same run by the keel program.

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>

#include "CApi/Handles.h"
#include "FineTuning/TrainingFiles.h"
#include "Support/Programs.h"

using namespace keel::test;

namespace {

struct Job {
    Job() { writeFile(data, sums(12)); }

    KeelStatus create(const char* device = "cpu") {
        return keelFineTunerCreate(model.c_str(), data.c_str(), output.c_str(), device, &options, tuner.reset());
    }

    TemporaryFolder folder;
    std::string model = tinyModel();
    std::string data = folder / "data.jsonl";
    std::string output = folder / "tuned";
    KeelFineTuningOptions options = KEEL_INIT(KeelFineTuningOptions);
    Handle<KeelFineTuner, keelFineTunerDestroy> tuner;
};

}  // namespace

TEST_CASE("A run through keel.h, stopped and resumed, is that of keel train", "[capi][training]") {
    Job job;
    const nlohmann::json expected =
        resultOf({"train",      job.model, "--file",       job.data,  "--output",   job.folder / "whole",
                  "--device",   "cpu",     "--lora",       "2",       "--chunk",    "32",
                  "--steps",    "4",       "--lora-layer", "up_proj", "--warmup",   "1",
                  "--schedule", "cosine",  "--clip",       "0",       "--validate", job.data});
    const char* const layer = "up_proj";
    job.options = {.size = sizeof job.options,
                   .chunk = 32,
                   .loraRank = 2,
                   .loraLayers = &layer,
                   .loraLayerCount = 1,
                   .steps = 4,
                   .schedule = "cosine",
                   .warmupSteps = 1,
                   .clipNorm = -1,
                   .validationFile = job.data.c_str(),
                   .resume = 1};
    auto plan = KEEL_INIT(KeelFineTuningPlan);
    REQUIRE_OK(keelFineTuningPlan(job.model.c_str(), nullptr, "cpu", &job.options, &plan));
    CHECK(plan.total == expected["allocatedBytes"]);
    CHECK(plan.parameters == 4 * 2 * (128 + 384));

    REQUIRE_OK(job.create());
    REQUIRE_OK(keelFineTunerStep(job.tuner, nullptr));
    REQUIRE_OK(keelFineTunerCheckpoint(job.tuner));
    REQUIRE_OK(job.create());
    REQUIRE_OK(keelFineTunerGetPlan(job.tuner, &plan));
    auto step = KEEL_INIT(KeelFineTuningStep);
    REQUIRE_OK(keelFineTunerGetStep(job.tuner, 0, &step));
    CHECK(step.loss == expected["losses"][0].get<float>());
    while (keelFineTunerGetStepCount(job.tuner) < plan.steps) REQUIRE_OK(keelFineTunerStep(job.tuner, &step));
    CHECK(step.validationLoss == expected["validation"].back()["loss"].get<float>());
    CHECK_FAILS(keelFineTunerStep(job.tuner, &step), KEEL_INVALID_STATE, "all its steps");
    CHECK_FAILS(keelFineTunerGetStep(job.tuner, 4, &step), KEEL_INVALID_ARGUMENT, "there is no step 4");
    REQUIRE_OK(keelFineTunerFinish(job.tuner));
    CHECK((contentsOf(job.output) == contentsOf(job.folder / "whole")));
}

TEST_CASE("keel.h fine-tunes on a list of devices, and stops when asked", "[capi][training][ranks]") {
    Job job;
    job.options = {.size = sizeof job.options, .threads = 1, .chunk = 32, .steps = 2};
    auto planned = KEEL_INIT(KeelFineTuningPlan);
    auto alone = planned;
    auto found = planned;
    REQUIRE_OK(keelFineTuningRankPlan(job.model.c_str(), nullptr, "cpu", &job.options, 3, &planned));
    REQUIRE_OK(keelFineTuningPlan(job.model.c_str(), nullptr, "cpu", &job.options, &alone));
    REQUIRE_OK(job.create("cpu,cpu,cpu"));
    REQUIRE_OK(keelFineTunerGetPlan(job.tuner, &found));
    CHECK(found.total == planned.total);
    CHECK(found.optimizer < alone.optimizer / 2);

    REQUIRE_OK(keelFineTunerRequestStop(job.tuner));
    CHECK(keelFineTunerIsStopping(job.tuner) == 1);
    REQUIRE_OK(keelFineTunerStep(job.tuner, nullptr));
    CHECK(keelFineTunerIsStopping(job.tuner) == 0);
}

TEST_CASE("keel.h warns of a loss that has blown up", "[capi][training]") {
    Job job;
    job.options = {.size = sizeof job.options, .steps = 2, .learningRate = 1, .schedule = "constant"};
    REQUIRE_OK(job.create());
    for (const bool hasBlownUp : {false, true}) {
        REQUIRE_OK(keelFineTunerStep(job.tuner, nullptr));
        char* text = nullptr;
        std::size_t size = 0;
        REQUIRE_OK(keelFineTunerGetWarning(job.tuner, &text, &size));
        CHECK(std::string(text, size).starts_with("the loss blew up at step 2") == hasBlownUp);
        std::free(text);
    }
}

TEST_CASE("keel.h refuses a run that is bad, and says why", "[capi][training]") {
    Job job;
    job.options.schedule = "steep";
    CHECK_FAILS(job.create(), KEEL_INVALID_ARGUMENT, "unknown schedule 'steep'");
    job.options = {.size = sizeof job.options, .labelCount = 2};
    CHECK_FAILS(job.create(), KEEL_INVALID_ARGUMENT, "'labels' is null");
    job.options = {.size = sizeof job.options, .context = 3};
    CHECK_FAILS(job.create(), KEEL_FAILED, "line 1: it is too long");
    CHECK_FAILS(keelFineTunerStep(job.tuner, nullptr), KEEL_INVALID_ARGUMENT, "'tuner' is null");
    CHECK(keelFineTunerGetStepCount(job.tuner) == 0);
}
