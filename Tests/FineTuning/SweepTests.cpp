#include <filesystem>
#include <functional>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "FineTuning/TrainingFiles.h"
#include "Support/Checks.h"

import Keel.Test;
import Keel.Test.Sweep;

using namespace keel;
using namespace keel::test;

TEMPLATE_TEST_CASE("Any failure in a fine-tuning run leaves one that resumes", "[sweep][training]", Cpu, Cuda) {
    // Each read of each tensor fails in turn, so one block is plenty.
    const TemporaryFolder model{sourcePath("Tests/Data/Models/bert-classifier")};
    nlohmann::json config = nlohmann::json::parse(readFile(model / "config.json"));
    config["num_hidden_layers"] = 1;
    writeFile(model / "config.json", config.dump());
    HostWeights weights{SafeTensors{model.path()}};
    for (const std::string& name : weights.names()) {
        if (name.starts_with("bert.encoder.layer.1.")) weights.remove(name);
    }
    SafeTensors::write(model / "model.safetensors", weights);

    const TemporaryFolder folder;
    writeFile(folder / "data.jsonl", labelled);
    const FineTuningOptions options{
        .model = {.chunk = 32, .loraRank = 1, .loraLayers = {"value"}}, .steps = 2, .resume = true};
    sweep(TestType::id, [&](IExecutionContext& context) {
        FineTuner tuner{context, model.path(), folder / "data.jsonl", folder / "tuned", options};
        while (!tuner.isDone()) tuner.step();
        tuner.finish();
        std::vector<double> losses{tuner.history()[0].result.loss, tuner.history()[1].result.loss};
        remove_all(folder / "tuned");
        return losses;
    });
}
