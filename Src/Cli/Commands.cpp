#include "Cli/Commands.h"

#include <functional>
#include <string>
#include <vector>

#include "Cli/Launch.h"
#include "Common/Format.h"

#include "Cli/Queries.h"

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

Tokenizer tokenizerOf(const Arguments& arguments) {
    return Tokenizer{arguments.adapter ? filesOf(arguments).tokenizer() : findModelFolder(arguments.model)};
}

std::vector<std::int32_t> idsOf(const Arguments& arguments, Json& more) {
    if (!arguments.messages) {
        const Tokenizer tokenizer = tokenizerOf(arguments);
        return tokenizer.encode(readWholeText(arguments), encodeOptionsOf(arguments));
    }
    const PromptEncoder prompts{filesOf(arguments), chatTemplateOf(arguments)};
    const ChatPrompt prompt = prompts.chatTemplate().render(conversationOf(arguments));
    more["text"] = prompt.text;
    return prompt.encode(prompts.tokenizer());
}

void tokenizeWithOffsets(const Arguments& arguments) {
    const Tokenizer tokenizer = tokenizerOf(arguments);
    const std::string text = readWholeText(arguments);
    const std::vector<PlacedToken> tokens = tokenizer.encodeWithOffsets(text, encodeOptionsOf(arguments));
    ResultStream results{arguments.json, "ids"};
    if (arguments.json) {
        for (const PlacedToken& token : tokens) results.add(std::to_string(token.id));
        results.startList("offsets");
        for (const PlacedToken& token : tokens) results.add(formatted("[{},{}]", token.range.begin, token.range.end));
        results.startList("words");
        for (const PlacedToken& token : tokens) results.add(token.word ? std::to_string(*token.word) : "null");
    } else {
        for (const auto& [id, range, word] : tokens) {
            results.add(formatted("{}\t{}\t{}\t{}\t{}\n", id, range.begin, range.end,
                                  word ? std::to_string(*word) : "-",
                                  toText(text.substr(range.begin, range.end - range.begin))));
        }
    }
    results.finish(Json::object());
}

void tokenize(const Arguments& arguments) {
    if (arguments.offsets) return tokenizeWithOffsets(arguments);
    Json more = Json::object();
    const std::vector<std::int32_t> ids = idsOf(arguments, more);
    ResultStream results{arguments.json, "ids"};
    for (std::size_t i = 0; i < ids.size(); ++i)
        results.add(formatted("{}{}", i > 0 && !arguments.json ? " " : "", ids[i]));
    if (!arguments.json) results.add("\n");
    results.finish(more);
}

}  // namespace

void runCommand(const Arguments& arguments) {
    switch (arguments.command) {
        case Command::Devices: return devices(arguments);
        case Command::Chat: return runOnRanks(arguments, chat);
        case Command::Classify: return runOnRanks(arguments, classify);
        case Command::Embed: return runOnRanks(arguments, embed);
        case Command::Footprint: return runOnFirstRank(arguments, footprint);
        case Command::Generate: return runOnRanks(arguments, generate);
        case Command::Quantize: return runOnFirstRank(arguments, quantize);
        case Command::Rerank: return runOnRanks(arguments, rerank);
        case Command::Score: return runOnRanks(arguments, score);
        case Command::Serve: return runOnRanks(arguments, serve);
        case Command::Tokenize: return runOnFirstRank(arguments, tokenize);
        case Command::Train: return runOnRanks(arguments, train);
    }
}

}  // namespace keel::cli
