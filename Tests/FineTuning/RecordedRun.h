/// Include it after every standard header.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "Support/Checks.h"
#include "Support/Files.h"

import Keel.Test;

namespace keel::test {

using nlohmann::json;

inline const json& recordedRuns() {
    static const json read = json::parse(readFile(sourcePath("Tests/Data/Training/losses.json")));
    return read;
}

/// What Scripts/Fixtures/make_training.py trained, to be trained again.
struct RecordedRun {
    explicit RecordedRun(const json& recorded, const std::vector<ModelFamily>& families = builtInFamilies())
        : run(recorded), model(readConfig(families)) {
        if (!run.contains("lora")) return;
        options.loraRank = 3;
        options.loraAlpha = 5;
        for (const auto& [layer, inputs] : run["lora"].items()) {
            std::vector<double> values(3 * inputs.get<std::size_t>());
            for (std::size_t i = 0; i < values.size(); ++i)
                values[i] = (static_cast<double>((i * 7 + layer.size()) % 23) - 11) / 50;
            weights.add(layer + ".lora_A.weight", DType::F32, {3, inputs.get<std::int64_t>()}, values);
        }
    }

    static RecordedRun of(const std::string& model, bool hasLora,
                          const std::vector<ModelFamily>& families = builtInFamilies()) {
        return RecordedRun{*std::ranges::find_if(recordedRuns()["runs"],
                                                 [&](const json& one) {
                                                     return one["model"] == model && one.contains("lora") == hasLora;
                                                 }),
                           families};
    }

    ModelConfig readConfig(const std::vector<ModelFamily>& families) const {
        json config = json::parse(readFile(folder / "config.json"));
        if (run["problem"] != "tokens") config["problem_type"] = run["problem"];
        return ModelConfig::fromJson(config.dump(), families);
    }

    std::vector<Example> batch(std::size_t step) const {
        std::vector<Example> examples;
        for (const json& given : recordedRuns()["batches"][step % recordedRuns()["batches"].size()]) {
            Example& example = examples.emplace_back(Example{.ids = given["ids"], .label = given["label"]});
            example.learnt.resize(given["firstLearnt"], false);
            example.learnt.resize(example.ids.size(), true);
            example.scores.resize(model.labels.size(), given["score"]);
        }
        return examples;
    }

    std::vector<float> losses(IExecutionContext& context) const {
        ModelTrainer trainer{context, model, weights, options};
        const std::size_t allocations = context.getMemoryUse().allocations;
        std::vector<float> found;
        while (found.size() < run["losses"].size())
            found.push_back(trainer.trainer().result(trainer.step(batch(found.size()))).loss);
        CHECK(context.getMemoryUse().allocations == allocations);
        return found;
    }

    void checkFollowed(IExecutionContext& context, double tolerance) const {
        CAPTURE(run["model"], run["problem"], options.loraRank);
        const std::vector<float> found = losses(context);
        for (std::size_t step = 0; step < found.size(); ++step) {
            CAPTURE(step, found[step], run["losses"][step]);
            REQUIRE(std::abs(found[step] - run["losses"][step].get<double>()) < tolerance);
        }
    }

    const json& run;
    std::filesystem::path folder = sourcePath("Tests/Data/Models") / run["model"].get<std::string>();
    ModelConfig model;
    HostWeights weights{SafeTensors{folder}};
    ModelTrainerOptions options{.type = DType::F32,
                                .context = 80,
                                .chunk = 104,
                                .optimizer = {.learningRate = 2e-3,
                                              .weightDecay = 0.1,
                                              .clipNorm = 1,
                                              .schedule = Schedule::Cosine,
                                              .warmupSteps = 3,
                                              .totalSteps = 20}};
};

}  // namespace keel::test
