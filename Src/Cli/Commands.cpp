#include "Cli/Commands.h"

#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "Common/Format.h"

#include "Cli/Running.h"

namespace keel::cli {
namespace {

void devices(const Arguments& arguments) {
    const DeviceList list = listDevices();
    Json result{{"devices", Json::array()}};
    std::string text;
    for (const DeviceId device : list.devices) {
        const DeviceSpec spec = describeDevice(device);
        result["devices"].push_back({{"id", toString(device)},
                                     {"name", spec.name},
                                     {"architecture", spec.architecture},
                                     {"multiprocessors", spec.multiprocessors},
                                     {"memory", spec.memoryBytes}});
        const std::string units = device.type == DeviceType::Cpu
                                      ? formatted("{} threads", spec.multiprocessors)
                                      : formatted("sm_{}, {} multiprocessors", spec.architecture, spec.multiprocessors);
        text += formatted("{:<7} {}, {}, {}\n", toString(device), spec.name, units, formatBytes(spec.memoryBytes));
    }
    if (!list.whyNoGpu.empty()) {
        result["whyNoGpu"] = list.whyNoGpu;
        text += formatted("no GPU: {}\n", list.whyNoGpu);
    }
    arguments.json ? printJson(result) : printResult(text);
}

DeviceSpec targetOf(const Arguments& arguments) {
    if (arguments.target == "cpu") return describeDevice(DeviceId::cpu());
    if (arguments.target) return DeviceSpec::named(*arguments.target);
    return describeDevice(arguments.device == "auto" ? listDevices().devices.front()
                                                     : DeviceId::parse(arguments.device));
}

std::int64_t fitContext(const Arguments& arguments, const DeviceSpec& target, const ModelConfig& model) {
    if (arguments.headroom > arguments.budget.value()) throw std::runtime_error("--headroom is more than --budget");
    const std::size_t budget = arguments.budget.value() - arguments.headroom;
    GeneratorOptions options = generatorOptionsOf(arguments);
    if (const auto context = Generator::longestContext(target, model, budget, options)) return *context;
    options.context = 1;
    throw std::runtime_error(formatted("no context fits in {}: even one token takes {}", formatBytes(budget),
                                       formatBytes(Generator::footprint(target, model, options).peak())));
}

/// A model's memory, and the sizes that it was planned for.
struct Planned {
    Footprint bytes;
    DType type;
    Json sizes;
    std::string description;
};

Planned plan(const Arguments& arguments, const DeviceSpec& target, const ModelConfig& model) {
    if (model.isDecoder()) {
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
    if (model.spec().imageEncoder) {
        const ImageEncoderOptions options = ImageEncoder::resolve(target, model, imageOptionsOf(arguments));
        return {ImageEncoder::footprint(target, model, options),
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

void footprint(const Arguments& arguments) {
    const ModelConfig model = ModelConfig::read(findModelFolder(arguments.model));
    const DeviceSpec target = targetOf(arguments);
    const Planned planned = plan(arguments, target, model);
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
    addRow("weights", "weights", bytes.weights);
    addRow("state", "state", bytes.state);
    addRow("activations", "activations", bytes.activations);
    addRow("scratch", "scratch", bytes.scratch);
    addRow("workspace", "workspace", bytes.workspace);
    addRow("total", "total", bytes.total(),
           target.type == DeviceType::Cuda ? "and the driver's own, about 0.6 GiB" : "");
    addRow("loadStaging", "load staging", bytes.loadStaging, "only while loading");
    addRow("peak", "peak", bytes.peak(), bytes.peak() > target.memoryBytes ? "more than this device has" : "");
    addRow("pinned", "pinned", bytes.pinned, "host memory");
    arguments.json ? printJson(result) : printResult(table);
}

void tokenize(const Arguments& arguments) {
    const Tokenizer tokenizer{findModelFolder(arguments.model)};
    const std::vector<std::int32_t> ids = tokenizer.encode(readWholeText(arguments), encodeOptionsOf(arguments));
    if (arguments.json) return printJson({{"ids", ids}});
    std::string text;
    for (const std::int32_t id : ids) text.append(text.empty() ? "" : " ").append(std::to_string(id));
    printResult(text + "\n");
}

}  // namespace

void runCommand(const Arguments& arguments) {
    switch (arguments.command) {
        case Command::Devices: return devices(arguments);
        case Command::Classify: return classify(arguments);
        case Command::Embed: return embed(arguments);
        case Command::Footprint: return footprint(arguments);
        case Command::Generate: return generate(arguments);
        case Command::Rerank: return rerank(arguments);
        case Command::Score: return score(arguments);
        case Command::Tokenize: return tokenize(arguments);
    }
}

}  // namespace keel::cli
