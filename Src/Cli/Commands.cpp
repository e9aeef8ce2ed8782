#include "Cli/Commands.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <filesystem>
#include <format>
#include <functional>
#include <memory>
#include <nlohmann/json.hpp>
#include <numeric>
#include <random>
#include <regex>
#include <stdexcept>
#include <vector>

#include "Cli/Output.h"

import Keel;

namespace keel::cli {
namespace {

using Json = nlohmann::ordered_json;
using Clock = std::chrono::steady_clock;

void printJson(const Json& result) {
    printResult(result.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n");
}

GeneratorOptions optionsOf(const Arguments& arguments) {
    GeneratorOptions options{.context = arguments.context,
                             .sequences = arguments.sequences,
                             .chunk = arguments.chunk,
                             .replay = !arguments.noReplay};
    if (arguments.weights) options.setWeights(*arguments.weights);
    return options;
}

/// A model loaded on the device that was asked for, with a context of `tokens` if the default is too short.
struct LoadedModel {
    std::string whyNoGpu;
    std::unique_ptr<IExecutionContext> context;
    Generator generator;

    LoadedModel(const Arguments& arguments, const std::filesystem::path& folder, const ModelConfig& model,
                std::int64_t tokens)
        : context(arguments.device == "auto" ? makeBestContext(&whyNoGpu)
                                             : makeContext(DeviceId::parse(arguments.device))),
          generator(load(optionsOf(arguments), folder, model, tokens)) {}

    std::string describe() const {
        return std::format("{} ({}){}", toString(context->getDeviceId()), context->getSpec().name,
                           whyNoGpu.empty() ? "" : ", since " + whyNoGpu);
    }

private:
    Generator load(GeneratorOptions options, const std::filesystem::path& folder, const ModelConfig& model,
                   std::int64_t tokens) const {
        const std::int64_t usual = Generator::resolve(context->getSpec(), model, options).context.value();
        if (!options.context) options.context = std::clamp(tokens, usual, model.contextLimit);
        ProgressBar progress{"loading"};
        options.onProgress = [&](std::size_t done, std::size_t total) { progress.show(done, total); };
        return {*context, model, SafeTensors{folder}, options};
    }
};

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
        const std::string units = device.type == DeviceType::Cpu ? std::format("{} threads", spec.multiprocessors)
                                                                 : std::format("sm_{}, {} multiprocessors",
                                                                               spec.architecture, spec.multiprocessors);
        text += std::format("{:<7} {}, {}, {}\n", toString(device), spec.name, units, formatBytes(spec.memoryBytes));
    }
    if (!list.whyNoGpu.empty()) {
        result["whyNoGpu"] = list.whyNoGpu;
        text += std::format("no GPU: {}\n", list.whyNoGpu);
    }
    arguments.json ? printJson(result) : printResult(text);
}

DeviceSpec targetOf(const Arguments& arguments) {
    if (arguments.target) {
        return *arguments.target == "cpu" ? describeDevice(DeviceId::cpu()) : DeviceSpec::named(*arguments.target);
    }
    return describeDevice(arguments.device == "auto" ? listDevices().devices.front()
                                                     : DeviceId::parse(arguments.device));
}

std::int64_t fitContext(const Arguments& arguments, const DeviceSpec& target, const ModelConfig& model) {
    const std::size_t budget = arguments.budget.value() - std::min(arguments.headroom, arguments.budget.value());
    GeneratorOptions options = optionsOf(arguments);
    if (const auto context = Generator::longestContext(target, model, budget, options)) return *context;
    options.context = 1;
    throw std::runtime_error(std::format("no context fits in {}: even one token takes {}", formatBytes(budget),
                                         formatBytes(Generator::footprint(target, model, options).peak())));
}

void footprint(const Arguments& arguments) {
    const ModelConfig model = ModelConfig::read(findModelFolder(arguments.model));
    const DeviceSpec target = targetOf(arguments);
    GeneratorOptions options = optionsOf(arguments);
    if (arguments.budget) options.context = fitContext(arguments, target, model);
    options = Generator::resolve(target, model, options);
    const Footprint bytes = Generator::footprint(target, model, options);

    Json result{{"target", target.name},
                {"type", toString(options.type.value())},
                {"context", options.context.value()},
                {"sequences", options.sequences}};
    std::string table = std::format("{} on {}: {} x {} tokens{}\n",
                                    arguments.weights.value_or(std::string{toString(options.type.value())}),
                                    target.name, options.sequences, options.context.value(),
                                    arguments.budget ? ", the longest context that fits the budget" : "");
    const auto addRow = [&](const char* key, const char* label, std::size_t size, const char* note = nullptr) {
        result[key] = size;
        table += std::format("  {:<13}{:>10}  {}", label, formatBytes(size),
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

Sampling samplingOf(const Arguments& arguments, const std::filesystem::path& folder) {
    Sampling sampling;
    try {
        if (!arguments.noGenerationConfig) sampling = readSamplingDefaults(folder);
    } catch (const std::runtime_error& error) {
        throw std::runtime_error(std::format("{} (--no-generation-config ignores these settings)", error.what()));
    }
    // A filter says that draws are wanted, even if the folder's default is greedy.
    if (sampling.temperature == 0 && (arguments.topK || arguments.topP)) sampling.temperature = 1;
    return {arguments.temperature.value_or(sampling.temperature), arguments.topK.value_or(sampling.topK),
            arguments.topP.value_or(sampling.topP), arguments.seed.value_or(std::random_device{}())};
}

Json toJson(const std::vector<NodeProfile>& nodes) {
    Json rows = Json::array();
    for (const auto& [name, seconds, bytes] : nodes)
        rows.push_back({{"name", name}, {"seconds", seconds}, {"bytes", bytes}});
    return rows;
}

/// Nodes that differ only in their layer share a row.
std::string profileTable(const std::string& title, const std::vector<NodeProfile>& nodes) {
    std::vector<std::pair<NodeProfile, int>> rows;
    const std::regex layerNumber{R"(\.[0-9]+\.)"};
    double total = 0;
    for (const NodeProfile& node : nodes) {
        const std::string name = std::regex_replace(node.name, layerNumber, ".*.");
        auto row = std::ranges::find(rows, name, [](const auto& entry) { return entry.first.name; });
        if (row == rows.end()) row = rows.insert(row, {{name}, 0});
        row->first.seconds += node.seconds;
        row->first.bytes += node.bytes;
        ++row->second;
        total += node.seconds;
    }
    std::string table = std::format("\n{:<44}{:>6}{:>10}{:>8}{:>9}", title, "nodes", "µs each", "share", "GB/s");
    for (const auto& [sum, count] : rows) {
        table += std::format("\n  {:<42}{:>6}{:>10.1f}{:>7.1f}%{:>9.1f}", sum.name, count, sum.seconds / count * 1e6,
                             100 * sum.seconds / total, static_cast<double>(sum.bytes) / sum.seconds / 1e9);
    }
    return table;
}

void generate(const Arguments& arguments) {
    const std::filesystem::path folder = findModelFolder(arguments.model);
    const ModelConfig config = ModelConfig::read(folder);
    const Tokenizer tokenizer{folder};
    const Request request{tokenizer.encode(arguments.prompt), arguments.maxTokens, samplingOf(arguments, folder)};
    LoadedModel model{arguments, folder, config,
                      std::ssize(request.prompt) + std::min(request.maxTokens, config.contextLimit)};

    StreamingDecoder decoder{tokenizer};
    const std::size_t allocationsBefore = model.context->getMemoryUse().allocations;
    const Clock::time_point start = Clock::now();
    Clock::time_point first;
    Clock::time_point last;
    const Completion completion = model.generator.generate(request, [&](std::int32_t id) {
        last = Clock::now();
        if (first == Clock::time_point{}) first = last;
        if (!arguments.json) printResult(decoder.push(id));
        return true;
    });

    const auto seconds = [](Clock::duration time) { return std::chrono::duration<double>(time).count(); };
    const std::size_t tokens = completion.ids.size();
    const double tokensPerSecond = tokens > 1 ? static_cast<double>(tokens - 1) / seconds(last - first) : 0;
    const double secondsToFirst = tokens > 0 ? seconds(first - start) : 0;
    const MemoryUse use = model.context->getMemoryUse();
    const std::size_t planned = model.generator.footprint().total();
    const GeneratorProfile profile = arguments.profile ? model.generator.profile(request.prompt) : GeneratorProfile{};
    if (arguments.json) {
        Json result({{"promptIds", request.prompt},
                     {"ids", completion.ids},
                     {"text", tokenizer.decode(completion.ids)},
                     {"stopReason", toString(completion.stopReason)},
                     {"seed", request.sampling.seed},
                     {"device", toString(model.context->getDeviceId())},
                     {"secondsToFirstToken", secondsToFirst},
                     {"tokensPerSecond", tokensPerSecond},
                     {"plannedBytes", planned},
                     {"allocatedBytes", use.deviceBytes},
                     {"allocationsWhileRunning", use.allocations - allocationsBefore}});
        if (arguments.profile)
            result["profile"] = {{"prefill", toJson(profile.prefill)}, {"step", toJson(profile.step)}};
        return printJson(result);
    }
    printResult(decoder.finish() + "\n");
    printMessage(std::format("\non {}", model.describe()));
    printMessage(std::format("{} tokens at {:.1f} tokens/s, the first after {:.1f} ms; stopped by {}", tokens,
                             tokensPerSecond, secondsToFirst * 1e3, toString(completion.stopReason)));
    printMessage(std::format("planned {} bytes, allocated {} bytes, and {} allocations while running", planned,
                             use.deviceBytes, use.allocations - allocationsBefore));
    if (!arguments.profile) return;
    printMessage(profileTable(std::format("prefill of {} tokens", profile.prefillTokens), profile.prefill));
    printMessage(profileTable("decode step", profile.step));
}

void score(const Arguments& arguments) {
    const std::filesystem::path folder = findModelFolder(arguments.model);
    const ModelConfig config = ModelConfig::read(folder);
    const Tokenizer tokenizer{folder};
    const std::vector<std::int32_t> ids = tokenizer.encode(readTextFile(arguments.file));
    if (ids.size() < 2) {
        throw std::runtime_error(
            std::format("{}: a score needs two tokens or more, found {}", arguments.file, ids.size()));
    }
    LoadedModel model{arguments, folder, config, std::ssize(ids)};
    const std::vector<float> logProbs = model.generator.score(ids);
    const double perplexity =
        std::exp(-std::accumulate(logProbs.begin(), logProbs.end(), 0.0) / static_cast<double>(logProbs.size()));
    if (arguments.json) {
        return printJson({{"ids", ids},
                          {"logProbs", logProbs},
                          {"perplexity", perplexity},
                          {"device", toString(model.context->getDeviceId())}});
    }
    std::string table;
    for (std::size_t i = 0; i < logProbs.size(); ++i) {
        const Json text = tokenizer.decode(std::array{ids[i + 1]}, {.skipSpecialTokens = false});
        table += std::format("{}\t{:.4f}\t{}\n", ids[i + 1], logProbs[i], text.dump());
    }
    printResult(std::format("{}perplexity {:.4f}\n", table, perplexity));
    printMessage(std::format("on {}", model.describe()));
}

void tokenize(const Arguments& arguments) {
    const Tokenizer tokenizer{findModelFolder(arguments.model)};
    const std::vector<std::int32_t> ids = tokenizer.encode(readTextFile(arguments.file));
    if (arguments.json) return printJson({{"ids", ids}});
    std::string text;
    for (const std::int32_t id : ids) text.append(text.empty() ? "" : " ").append(std::to_string(id));
    printResult(text + "\n");
}

}  // namespace

void runCommand(const Arguments& arguments) {
    switch (arguments.command) {
        case Command::Devices: return devices(arguments);
        case Command::Footprint: return footprint(arguments);
        case Command::Generate: return generate(arguments);
        case Command::Score: return score(arguments);
        case Command::Tokenize: return tokenize(arguments);
    }
}

}  // namespace keel::cli
