// The commands that run a language model.

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <filesystem>
#include <functional>
#include <numeric>
#include <random>
#include <regex>
#include <stdexcept>
#include <vector>

#include "Common/Format.h"

#include "Cli/Commands.h"
#include "Cli/Running.h"

namespace keel::cli {
namespace {

using Clock = std::chrono::steady_clock;

ModelConfig readDecoder(const ModelFiles& files) {
    ModelConfig model = ModelConfig::read(files);
    if (model.isDecoder()) return model;
    throw std::runtime_error(formatted("{}: a {} model does not generate text; see embed, classify and rerank",
                                       files.base().string(), model.modelType));
}

/// With a context of `tokens` if the default is too short.
Generator load(const Arguments& arguments, IExecutionContext& context, const ModelFiles& files,
               const ModelConfig& model, std::int64_t tokens) {
    GeneratorOptions options = generatorOptionsOf(arguments);
    const std::int64_t usual = Generator::resolve(context.getSpec(), model, options).context.value();
    if (!options.context) options.context = std::clamp(tokens, usual, model.contextLimit);
    return withProgress([&](const LoadProgress& show) {
        options.onProgress = show;
        return Generator{context, model, SafeTensors{files.base()}, options};
    });
}

Sampling samplingOf(const Arguments& arguments, const std::filesystem::path& folder) {
    Sampling sampling;
    try {
        if (!arguments.noGenerationConfig) sampling = readSamplingDefaults(folder);
    } catch (const std::runtime_error& error) {
        throw std::runtime_error(formatted("{} (--no-generation-config ignores these settings)", error.what()));
    }
    // A filter says that draws are wanted, even if the folder's default is greedy.
    if (sampling.temperature == 0 && (arguments.topK || arguments.topP)) sampling.temperature = 1;
    return {arguments.temperature.value_or(sampling.temperature), arguments.topK.value_or(sampling.topK),
            arguments.topP.value_or(sampling.topP), arguments.seed.value_or(std::random_device{}()),
            arguments.repetitionPenalty.value_or(sampling.repetitionPenalty)};
}

Json toJson(const std::vector<NodeProfile>& nodes) {
    Json rows = Json::array();
    for (const auto& [name, seconds, bytes] : nodes)
        rows.push_back({{"name", name}, {"seconds", seconds}, {"bytes", bytes}});
    return rows;
}

/// Nodes that differ only in their layer share a row.
void printProfile(const std::string& title, const std::vector<NodeProfile>& nodes) {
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
    printMessage("");
    printMessage(formatted("{:<44}{:>6}{:>10}{:>8}{:>9}", title, "nodes", "µs each", "share", "GB/s"));
    for (const auto& [sum, count] : rows) {
        printMessage(formatted("  {:<42}{:>6}{:>10.1f}{:>7.1f}%{:>9.1f}", sum.name, count, sum.seconds / count * 1e6,
                               100 * sum.seconds / total, static_cast<double>(sum.bytes) / sum.seconds / 1e9));
    }
}

}  // namespace

void generate(const Arguments& arguments) {
    const ModelFiles files = filesOf(arguments);
    const ModelConfig config = readDecoder(files);
    const Tokenizer tokenizer{files.tokenizer()};
    const std::string prompt = arguments.prompt ? *arguments.prompt : readWholeText(arguments);
    const Request request{tokenizer.encode(prompt, encodeOptionsOf(arguments)), arguments.maxTokens,
                          samplingOf(arguments, files.generationConfig())};
    const ChosenDevice device{arguments};
    Generator generator = load(arguments, *device.context, files, config,
                               std::ssize(request.prompt) + std::min(request.maxTokens, config.contextLimit));

    const DecodeOptions decoding{.continues = !tokenizer.decode(request.prompt).empty()};
    StreamingDecoder decoder{tokenizer, decoding};
    const std::size_t allocationsBefore = device.context->getMemoryUse().allocations;
    const Clock::time_point start = Clock::now();
    Clock::time_point first;
    Clock::time_point last;
    const Completion completion = generator.generate(request, [&](std::int32_t id) {
        last = Clock::now();
        if (first == Clock::time_point{}) first = last;
        if (!arguments.json) printGenerated(decoder.push(id));
        return true;
    });

    const auto seconds = [](Clock::duration time) { return std::chrono::duration<double>(time).count(); };
    const std::size_t tokens = completion.ids.size();
    const double tokensPerSecond = tokens > 1 ? static_cast<double>(tokens - 1) / seconds(last - first) : 0;
    const double secondsToFirst = tokens > 0 ? seconds(first - start) : 0;
    const MemoryUse use = device.context->getMemoryUse();
    const std::size_t planned = generator.footprint().total();
    const GeneratorProfile profile = arguments.profile ? generator.profile(request.prompt) : GeneratorProfile{};
    if (arguments.json) {
        Json result({{"promptIds", request.prompt},
                     {"ids", completion.ids},
                     {"text", tokenizer.decode(completion.ids, decoding)},
                     {"stopReason", toString(completion.stopReason)},
                     {"seed", request.sampling.seed},
                     {"device", device.name()},
                     {"secondsToFirstToken", secondsToFirst},
                     {"tokensPerSecond", tokensPerSecond},
                     {"draftedTokens", completion.draftedTokens},
                     {"acceptedTokens", completion.acceptedTokens},
                     {"plannedBytes", planned},
                     {"allocatedBytes", use.deviceBytes},
                     {"allocationsWhileRunning", use.allocations - allocationsBefore}});
        if (arguments.profile)
            result["profile"] = {{"prefill", toJson(profile.prefill)}, {"step", toJson(profile.step)}};
        return printJson(result);
    }
    printGenerated(decoder.finish() + "\n");
    printMessage("");
    printMessage(formatted("on {}", device.describe()));
    printMessage(formatted("{} tokens at {:.1f} tokens/s, the first after {:.1f} ms; stopped by {}", tokens,
                           tokensPerSecond, secondsToFirst * 1e3, toString(completion.stopReason)));
    if (completion.draftedTokens > 0) {
        printMessage(formatted("{} of {} guesses were right, for {:.2f} tokens a pass", completion.acceptedTokens,
                               completion.draftedTokens,
                               static_cast<double>(tokens) / static_cast<double>(tokens - completion.acceptedTokens)));
    }
    printMessage(formatted("planned {} bytes, allocated {} bytes, and {} allocations while running", planned,
                           use.deviceBytes, use.allocations - allocationsBefore));
    if (!arguments.profile) return;
    printProfile(formatted("prefill of {} tokens", profile.prefillTokens), profile.prefill);
    printProfile("decode step", profile.step);
}

void score(const Arguments& arguments) {
    const ModelFiles files = filesOf(arguments);
    const ModelConfig config = readDecoder(files);
    const Tokenizer tokenizer{files.tokenizer()};
    const std::vector<std::int32_t> ids = tokenizer.encode(readWholeText(arguments), encodeOptionsOf(arguments));
    if (ids.size() < 2) {
        throw std::runtime_error(
            formatted("{}: a score needs two tokens or more, found {}", inputOf(arguments).string(), ids.size()));
    }
    const ChosenDevice device{arguments};
    Generator generator = load(arguments, *device.context, files, config, std::ssize(ids));
    const std::vector<float> logProbs = generator.score(ids);
    const double perplexity =
        std::exp(-std::accumulate(logProbs.begin(), logProbs.end(), 0.0) / static_cast<double>(logProbs.size()));
    if (arguments.json) {
        return printJson({{"ids", ids}, {"logProbs", logProbs}, {"perplexity", perplexity}, {"device", device.name()}});
    }
    std::string table;
    for (std::size_t i = 0; i < logProbs.size(); ++i) {
        const Json text = tokenizer.decode(std::array{ids[i + 1]}, {.skipSpecialTokens = false, .continues = true});
        table += formatted("{}\t{:.4f}\t{}\n", ids[i + 1], logProbs[i], toText(text));
    }
    printResult(formatted("{}perplexity {:.4f}\n", table, perplexity));
    printMessage(formatted("on {}", device.describe()));
}

}  // namespace keel::cli
