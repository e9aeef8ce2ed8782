// Keel's side of from_scratch.py: trains a folder's decoder in bf16 on given batches, and prints each step's loss.

#include <cstdint>
#include <exception>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

import Keel.Devices;
import Keel.FineTuning;
import Keel.Formats;
import Keel.Models;

int main(int argc, char** argv) try {
    using namespace keel;
    using Batch = std::vector<std::vector<std::int32_t>>;
    if (argc != 4) {
        std::cerr << "usage: keel-bench-from-scratch FOLDER RUN.json DEVICE\n";
        return 2;
    }
    const std::filesystem::path folder = argv[1];
    const auto run = nlohmann::json::parse(std::ifstream{argv[2]});
    const auto batches = run.at("batches").get<std::vector<Batch>>();
    const Optimizer optimizer{.learningRate = run.at("learningRate"),
                              .weightDecay = run.at("weightDecay"),
                              .clipNorm = 1,
                              .schedule = Schedule::Cosine,
                              .warmupSteps = run.at("warmupSteps"),
                              .totalSteps = std::ssize(batches)};

    const auto context = makeContext(DeviceId::parse(argv[3]));
    ModelTrainer model{*context,
                       ModelConfig::read(folder),
                       SafeTensors{folder},
                       {.type = DType::BF16,
                        .context = std::ssize(batches.at(0).at(0)),
                        .sequences = static_cast<int>(batches[0].size()),
                        .optimizer = optimizer}};
    for (const Batch& batch : batches) {
        std::vector<Example> examples;
        for (const std::vector<std::int32_t>& ids : batch) examples.push_back({ids});
        std::cout << model.trainer().result(model.step(examples)).loss << '\n';
    }
} catch (const std::exception& error) {
    std::cerr << "keel-bench-from-scratch: " << error.what() << '\n';
    return 1;
}
