// The commands that run a language model once.

#include <algorithm>
#include <array>
#include <cmath>
#include <filesystem>
#include <functional>
#include <numeric>
#include <regex>
#include <stdexcept>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "Common/Format.h"

#include "Cli/Commands.h"
#include "Cli/Queries.h"

namespace keel::cli {
namespace {

constexpr std::int64_t usualContinuation = 128;
constexpr std::int64_t roomForAnswer = 2048;

Query::Prompt promptOf(const Arguments& arguments, const PromptEncoder& prompts) {
    Conversation conversation = conversationOf(arguments);
    if (arguments.messages) return conversation;
    std::string text = arguments.prompt ? *arguments.prompt : readWholeText(arguments);
    const bool isChat = arguments.system || (prompts.hasChatTemplate() && !arguments.raw && !arguments.noSpecialTokens);
    if (!isChat) return RawText{std::move(text), !arguments.noSpecialTokens};
    conversation.add({"user", std::move(text)});
    return conversation;
}

Json toJson(const std::vector<LogProbs>& tokens) {
    Json rows = Json::array();
    for (const auto& [chosen, likeliest] : tokens) {
        Json& row = rows.emplace_back(Json{{"id", chosen.id}, {"logProb", chosen.logProb}, {"top", Json::array()}});
        for (const auto [id, logProb] : likeliest) row["top"].push_back({{"id", id}, {"logProb", logProb}});
    }
    return rows;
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
    const PromptEncoder prompts{files, chatTemplateOf(arguments)};
    Query query = queryOf(arguments);
    query.prompt = promptOf(arguments, prompts);
    if (!query.maxTokens && std::holds_alternative<RawText>(query.prompt)) query.maxTokens = usualContinuation;
    const GenerationConfig defaults = generationConfigOf(arguments, files, query);
    const std::vector<std::int32_t> ids = prompts.encode(query.prompt);

    const ChosenDevice device{arguments};
    const std::int64_t room = std::min(query.maxTokens.value_or(roomForAnswer), config.contextLimit);
    Generator generator = loadGenerator(arguments, *device.context, files, config, std::ssize(ids) + room);
    const std::size_t planned = generator.footprint().total();
    const std::size_t allocationsBefore = device.context->getMemoryUse().allocations;
    const GeneratorProfile profile = arguments.profile ? generator.profile(ids) : GeneratorProfile{};
    Service service{std::move(generator), prompts, defaults};
    const Reply reply = receive(service.submit(query), !arguments.json);

    const std::size_t tokens = reply.ids.size();
    const double tokensPerSecond =
        tokens > 1 ? static_cast<double>(tokens - 1) / (reply.secondsToLastToken - reply.secondsToFirstToken) : 0;
    const MemoryUse use = device.context->getMemoryUse();
    if (arguments.json) {
        Json result({{"promptIds", reply.promptIds},
                     {"ids", reply.ids},
                     {"text", reply.text},
                     {"reasoning", reply.reasoning},
                     {"toolCalls", Json::array()},
                     {"stopReason", toString(reply.stopReason)},
                     {"seed", reply.seed},
                     {"device", device.name()},
                     {"secondsToFirstToken", reply.secondsToFirstToken},
                     {"tokensPerSecond", tokensPerSecond},
                     {"draftedTokens", reply.draftedTokens},
                     {"acceptedTokens", reply.acceptedTokens},
                     {"plannedBytes", planned},
                     {"allocatedBytes", use.deviceBytes},
                     {"allocationsWhileRunning", use.allocations - allocationsBefore}});
        for (const ToolCall& call : reply.toolCalls) result["toolCalls"].push_back(cli::toJson(call));
        if (service.rankMemory().size() > 1) result["ranks"] = cli::toJson(service.rankMemory());
        if (arguments.logProbs) result["logProbs"] = toJson(reply.logProbs);
        if (arguments.profile)
            result["profile"] = {{"prefill", toJson(profile.prefill)}, {"step", toJson(profile.step)}};
        return printJson(result);
    }
    const std::string guesses =
        reply.draftedTokens > 0 ? formatted("; {} of {} guesses were right", reply.acceptedTokens, reply.draftedTokens)
                                : "";
    printMessage(formatted("{} tokens at {:.1f} tokens/s{}; stopped by {}; {} on {}", tokens, tokensPerSecond, guesses,
                           toString(reply.stopReason), formatBytes(use.deviceBytes), device.describe()));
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
    Generator generator = loadGenerator(arguments, *device.context, files, config, std::ssize(ids));
    const std::vector<float> logProbs = generator.score(ids, arguments.stride);
    const double perplexity =
        std::exp(-std::accumulate(logProbs.begin(), logProbs.end(), 0.0) / static_cast<double>(logProbs.size()));
    if (arguments.json) {
        Json result({{"ids", ids},
                     {"logProbs", logProbs},
                     {"perplexity", perplexity},
                     {"context", generator.contextTokens()},
                     {"device", device.name()}});
        if (generator.rankMemory().size() > 1) result["ranks"] = cli::toJson(generator.rankMemory());
        return printJson(result);
    }
    std::string table;
    for (std::size_t i = 0; i < logProbs.size(); ++i) {
        const Json text = tokenizer.decode(std::array{ids[i + 1]}, {.skipSpecialTokens = false, .continues = true});
        table += formatted("{}\t{:.4f}\t{}\n", ids[i + 1], logProbs[i], toText(text));
    }
    printResult(formatted("{}perplexity {:.4f}\n", table, perplexity));
    const std::int64_t context = generator.contextTokens();
    const std::string windows = std::ssize(ids) > context ? formatted("in windows of {} tokens, ", context) : "";
    printMessage(formatted("{}on {}", windows, device.describe()));
}

}  // namespace keel::cli
