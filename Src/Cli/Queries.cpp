#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "Common/Format.h"

#include "Cli/Queries.h"

namespace keel::cli {
namespace {

/// A whole request may be given, whose settings would otherwise seem to apply.
void noteUnreadKeys(const std::filesystem::path& path, const std::string& text) {
    const auto object = nlohmann::json::parse(text, nullptr, false);
    if (!object.is_object()) return;
    std::string keys;
    for (const auto& [key, value] : object.items()) {
        constexpr std::array known{"messages", "tools", "chat_template_kwargs", "reasoning_effort", "model"};
        if (std::ranges::count(known, key) > 0) continue;
        keys += (keys.empty() ? "" : ", ") + key;
    }
    if (!keys.empty()) printMessage(formatted("{}: not read: {} (see --help for the options)", path.string(), keys));
}

}  // namespace

Conversation conversationOf(const Arguments& arguments) {
    Conversation conversation;
    if (arguments.system) conversation.add({"system", *arguments.system});
    if (arguments.messages) {
        const std::filesystem::path path = pathOf(*arguments.messages);
        try {
            const std::string text = readTextFile(path);
            conversation = Conversation::fromJson(text);
            noteUnreadKeys(path, text);
        } catch (const std::invalid_argument& error) {
            throw std::runtime_error(formatted("{}: {}", path.string(), error.what()));
        }
    }
    if (arguments.think) conversation.set("enable_thinking", *arguments.think ? "true" : "false");
    if (arguments.reasoningEffort) conversation.set("reasoning_effort", Json(*arguments.reasoningEffort).dump());
    return conversation;
}

Query queryOf(const Arguments& arguments) {
    Query query{.maxTokens = arguments.maxTokens,
                .decoding = {.temperature = arguments.temperature,
                             .topK = arguments.topK,
                             .topP = arguments.topP,
                             .minP = arguments.minP,
                             .seed = arguments.seed,
                             .repetitionPenalty = arguments.repetitionPenalty,
                             .presencePenalty = arguments.presencePenalty,
                             .frequencyPenalty = arguments.frequencyPenalty,
                             .bannedTokens = arguments.bannedTokens,
                             .minTokens = arguments.minTokens},
                .logProbs = arguments.logProbs};
    std::vector<TokenBias> biases;
    for (const auto& [id, bias] : arguments.biases) biases.push_back({{id}, bias});
    if (!biases.empty()) query.decoding.biases = biases;
    if (!arguments.stopStrings.empty()) query.decoding.stopStrings = arguments.stopStrings;
    if (arguments.schema) query.format = OutputFormat::jsonSchema(readTextFile(pathOf(*arguments.schema)));
    if (arguments.regex) query.format = OutputFormat::regex(*arguments.regex);
    return query;
}

GenerationConfig generationConfigOf(const Arguments& arguments, const ModelFiles& files, const Query& query) try {
    if (arguments.noGenerationConfig) return {};
    GenerationConfig config{files.generationConfig()};
    config.resolve(query.decoding);
    return config;
} catch (const std::runtime_error& error) {
    throw std::runtime_error(formatted("{} (--no-generation-config ignores these settings)", error.what()));
}

ModelConfig readDecoder(const ModelFiles& files) {
    ModelConfig model = readModel(files);
    if (model.isDecoder()) return model;
    throw std::runtime_error(formatted("{}: a {} model does not generate text; see embed, classify and rerank",
                                       files.base().string(), model.modelType));
}

Generator loadGenerator(const Arguments& arguments, IExecutionContext& context, const ModelFiles& files,
                        const ModelConfig& model, std::int64_t tokens) {
    GeneratorOptions options = generatorOptionsOf(arguments);
    const std::int64_t usual = Generator::resolve(context.getSpec(), model, options).context.value();
    if (!options.context) options.context = std::clamp(tokens, usual, model.contextLimit);
    return withProgress([&](const LoadProgress& show) {
        options.onProgress = show;
        return Generator{context, model, SafeTensors{files.base()}, options};
    });
}

Json toJson(const ToolCall& call) {
    return {{"id", call.id}, {"type", "function"}, {"function", {{"name", call.name}, {"arguments", call.arguments}}}};
}

Reply receive(ReplyStream stream, bool isShown, const std::function<bool()>& isInterrupted) {
    constexpr std::chrono::milliseconds betweenLooks{50};
    bool isReasoning = false;
    bool isLineOpen = false;
    bool hasResult = false;
    const auto endReasoning = [&] {
        if (std::exchange(isReasoning, false)) printAside("\n");
    };
    while (const std::optional<ReplyPart> part = stream.next(betweenLooks)) {
        if (isInterrupted && isInterrupted()) stream.cancel();
        if (!isShown) continue;
        isReasoning |= !part->reasoning.empty();
        printAside(part->reasoning);
        if (part->text.empty() && part->toolCalls.empty()) continue;
        endReasoning();
        hasResult = true;
        isLineOpen |= !part->text.empty();
        printGenerated(part->text);
        for (const ToolCall& call : part->toolCalls) {
            printResult((std::exchange(isLineOpen, false) ? "\n" : "") + toText(toJson(call)) + "\n");
        }
    }
    endReasoning();
    if (isShown && (isLineOpen || !hasResult)) printResult("\n");
    return stream.wait();
}

}  // namespace keel::cli
