#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "FineTuning/TrainingFiles.h"
#include "Support/Checks.h"

import Keel.FineTuning;
import Keel.Test.Sweep;

using namespace keel;
using namespace keel::test;

TEMPLATE_TEST_CASE("Any failure in a fine-tuning run leaves one that resumes", "[sweep][training]", Cpu, Cuda) {
    const TemporaryFolder folder;
    writeFile(folder / "data.jsonl", labelled);
    const FineTuningOptions options{
        .model = {.chunk = 32, .loraRank = 1, .loraLayers = {"value"}}, .steps = 2, .resume = true};
    sweep(TestType::id, [&](IExecutionContext& context) {
        FineTuner tuner{context, sourcePath("Tests/Data/Models/bert-classifier"), folder / "data.jsonl",
                        folder / "tuned", options};
        while (!tuner.isDone()) tuner.step();
        tuner.finish();
        std::vector<double> losses{tuner.history()[0].result.loss, tuner.history()[1].result.loss};
        remove_all(folder / "tuned");
        return losses;
    });
}
