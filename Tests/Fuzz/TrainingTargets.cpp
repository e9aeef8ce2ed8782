#include "TrainingTargets.h"

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "FineTuning/TrainingFiles.h"
#include "Refusable.h"

import Keel.Devices;
import Keel.FineTuning;

namespace keel::test {

void readExamples(std::string_view bytes) {
    static const TemporaryFolder folder;
    static const ModelFiles decoder{tinyModel()};
    static const ModelFiles encoder{sourcePath("Tests/Data/Models/bert")};
    static const ModelConfig decoderConfig = ModelConfig::read(decoder);
    static const ModelConfig encoderConfig = ModelConfig::read(encoder);
    const std::filesystem::path data = folder / "data";
    writeFile(data, bytes);
    refusable([&] { TrainingData::read(data, decoder, decoderConfig, {.chatTemplate = turnsTemplate}); });
    TrainingData::read(data, encoder, encoderConfig);
}

void resumeRun(std::string_view bytes) {
    static const TemporaryFolder folder;
    static CpuExecutionContext context{DeviceId::cpu(), 1};
    static const ModelFiles model{sourcePath("Tests/Data/Models/bert-classifier")};
    const std::filesystem::path data = folder / "data.jsonl";
    const std::filesystem::path output = folder / "tuned";
    const FineTuningOptions options{.model = {.chunk = 16, .loraRank = 1}, .steps = 2, .resume = true};
    const auto resume = [&] { return FineTuner{context, model, data, output, options}; };
    remove_all(output);
    writeFile(data, R"({"text": "a", "label": 1})");
    resume().checkpoint();

    for (const char* const name : {"training.json", "training.checkpoint"}) {
        const std::string sound = readFile(output / name);
        writeFile(output / name, bytes);
        refusable(resume);
        writeFile(output / name, sound);
    }
    // No fuzzer guesses a checksum, so a trainer saves the input as its notes.
    ModelTrainer trainer{context, ModelConfig::read(model), SafeTensors{model.base()}, resume().plan().options};
    trainer.step(std::vector{Example{{1, 2}}});
    trainer.trainer().save(output / "training.checkpoint", bytes);
    resume().checkpoint();
}

}  // namespace keel::test
