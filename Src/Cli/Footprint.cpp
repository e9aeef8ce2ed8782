// The command that states a model's memory.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "Common/Format.h"

#include "Cli/Commands.h"
#include "Cli/Running.h"
#include "Cli/Train.h"

namespace keel::cli {
namespace {

DeviceSpec targetOf(const Arguments& arguments) {
    if (arguments.target == "cpu") return describeDevice(DeviceId::cpu(), arguments.threads);
    if (arguments.target) return DeviceSpec::named(*arguments.target);
    return describeDevice(
        arguments.device == "auto" ? listDevices().devices.front() : DeviceId::parse(arguments.device),
        arguments.threads);
}

std::int64_t fitContext(const Arguments& arguments, const DeviceSpec& target, const ModelConfig& model) {
    const Budget budget{arguments, target};
    GeneratorOptions options = generatorOptionsOf(arguments);
    if (const auto context = Generator::longestContext(target, model, budget.usable(), options)) return *context;
    options.context = 1;
    throw std::runtime_error(
        formatted("no context fits in {}: even one token takes {}{}", formatBytes(budget.whole),
                  formatBytes(Generator::footprint(target, model, options).peak()),
                  budget.headroom > 0
                      ? formatted(", and {} is left for the driver (see --headroom)", formatBytes(budget.headroom))
                      : ""));
}

/// A model's memory, and the sizes that it was planned for.
struct Planned {
    Footprint bytes;
    DType type;
    Json sizes;
    std::string description;
};

Planned plan(const Arguments& arguments, const DeviceSpec& target, const ModelConfig& model) {
    if (model.generatesByDefault()) {
        GeneratorOptions options = generatorOptionsOf(arguments);
        if (arguments.budget) options.context = fitContext(arguments, target, model);
        options = Generator::resolve(target, model, options);
        return {Generator::footprint(target, model, options),
                options.type.value(),
                {{"context", options.context.value()}, {"sequences", options.sequences}},
                formatted("{} x {} tokens{}", options.sequences, options.context.value(),
                          arguments.budget ? ", the longest context that fits the budget" : "")};
    }
    if (arguments.budget)
        throw std::runtime_error("--budget finds a context for a model that generates text; this is an encoder");
    if (arguments.cache || arguments.cacheTokens || arguments.speculate || arguments.draft)
        throw std::runtime_error(
            "--cache, --cache-tokens, --speculate and --draft are for a model that generates text; this is an encoder");
    if (model.spec().imageEncoder) {
        const ImageClassifierOptions given = imageOptionsOf(arguments);
        const ImageEncoderOptions options = ImageEncoder::resolve(target, model, given.model);
        return {ImageClassifier::footprint(target, model, given),
                options.type.value(),
                {{"sequences", options.batch.value()}},
                formatted("{} images at a time", options.batch.value())};
    }
    const TextEncoderOptions options = TextEncoder::resolve(target, model, textOptionsOf(arguments));
    return {TextEncoder::footprint(target, model, options),
            options.type.value(),
            {{"context", options.context.value()}, {"chunk", options.chunk.value()}},
            formatted("{} tokens at a time, in texts of up to {}", options.chunk.value(), options.context.value())};
}

/// One of the parts that add up to a total.
struct Part {
    const char* key;
    const char* label;
    std::size_t bytes;
};

void print(const Arguments& arguments, const DeviceSpec& target, const Planned& planned,
           const std::vector<Part>& parts) {
    const Footprint& bytes = planned.bytes;
    const std::string format = arguments.weights.value_or(std::string{toString(planned.type)});
    Json result{{"target", target.name}, {"type", toString(planned.type)}, {"weightFormat", format}};
    result.update(planned.sizes);
    std::string table = formatted("{} on {}: {}\n", format, target.name, planned.description);
    const auto addRow = [&](const char* key, const char* label, std::size_t size, const char* note = nullptr) {
        result[key] = size;
        table += formatted("  {:<13}{:>10}  {}", label, formatBytes(size),
                           note != nullptr ? note : bar(size, bytes.total(), 40));
        table.erase(table.find_last_not_of(' ') + 1) += '\n';
    };
    for (const Part& part : parts) addRow(part.key, part.label, part.bytes);
    addRow("total", "total", bytes.total(), "");
    addRow("loadStaging", "load staging", bytes.loadStaging, "only while loading");
    if (bytes.images > 0) addRow("images", "images", bytes.images, "at most");
    addRow("peak", "peak", bytes.peak(), "");
    addRow("pinned", "pinned", bytes.pinned, "host memory");
    if (bytes.hostImages > 0) addRow("hostImages", "images", bytes.hostImages, "host memory, at most");
    addRow("driver", "driver", driverShare(target), "an estimate");
    const std::size_t needed = bytes.peak() + driverShare(target);
    const bool fits = bytes.fits(target);
    const std::string verdict = fits ? formatted("fits, with {} to spare", formatBytes(target.memoryBytes - needed))
                                     : formatted("does not fit: it needs {} more than this device has",
                                                 formatBytes(needed - target.memoryBytes));
    addRow("capacity", "capacity", target.memoryBytes, verdict.c_str());
    result["fits"] = fits;
    arguments.json ? printJson(result) : printResult(table);
}

void footprintOfTraining(const Arguments& arguments) {
    const ModelFiles files = filesOf(arguments);
    const DeviceSpec target = targetOf(arguments);
    const auto data = arguments.file.empty() ? std::nullopt : std::optional{inputOf(arguments)};
    const FineTuningPlan run =
        namingBadLines([&] { return FineTuner::plan(target, files, data, trainingOptionsOf(arguments, target)); });
    checkModel(files, {.takesText = false});
    const TrainingFootprint& bytes = run.footprint;
    print(arguments, target, {bytes.whole, run.options.type.value(), sizesOf(run), describe(run)},
          {{"weights", "weights", bytes.weights},
           {"gradients", "gradients", bytes.gradients},
           {"optimizer", "optimizer", bytes.optimizer},
           {"activations", "activations", bytes.activations}});
}

}  // namespace

void footprint(const Arguments& arguments) {
    if (arguments.train) return footprintOfTraining(arguments);
    const ModelFiles files = filesOf(arguments);
    const ModelConfig model = ModelConfig::read(files);
    const DeviceSpec target = targetOf(arguments);
    const Planned planned = plan(arguments, target, model);
    checkModel(files);
    if (arguments.draft) checkModel(findModelFolder(*arguments.draft), {.takesText = false});
    const Footprint& bytes = planned.bytes;
    print(arguments, target, planned,
          {{"weights", "weights", bytes.weights},
           {"state", model.generatesByDefault() ? "KV cache" : "state", bytes.state},
           {"activations", "activations", bytes.activations},
           {"scratch", "scratch", bytes.scratch},
           {"workspace", "workspace", bytes.workspace}});
}

}  // namespace keel::cli
