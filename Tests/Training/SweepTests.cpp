#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "Training/Regression.h"

import Keel.Test.Sweep;

using namespace keel;
using namespace keel::test;

TEMPLATE_TEST_CASE("Any failure in training, saving and resuming is survived", "[sweep][training]", Cpu, Cuda) {
    const TemporaryFolder folder;
    sweep(TestType::id, [&](IExecutionContext& context) {
        const Regression model{.type = DType::BF16, .microBatches = 2};
        const TrainerOptions options{.accumulates = true, .validates = true};
        std::optional<Trainer> trainer{std::in_place, context, model, model.file, options};
        model.train(*trainer, 1);
        trainer->save(folder / "checkpoint");
        trainer.emplace(context, model, model.file, options, TrainingCheckpoint{folder / "checkpoint"});
        model.train(*trainer, 2);
        Numbers found = valuesOf(*trainer->trainedWeights(), "head.weight");
        found.push_back(trainer->validate());
        return found;
    });
    for (const auto& entry : std::filesystem::directory_iterator{folder.path()}) {
        CHECK(entry.path().filename() == "checkpoint");
    }
}
