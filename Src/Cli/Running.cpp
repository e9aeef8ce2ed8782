#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <functional>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "Common/Format.h"

#include "Cli/Running.h"

namespace keel::cli {

ModelFiles filesOf(const Arguments& arguments) {
    return filesOf(arguments, arguments.model);
}

ModelFiles filesOf(const Arguments& arguments, const std::string& model) {
    const std::filesystem::path folder = findModelFolder(model);
    return {folder, arguments.adapter ? std::optional{findModelFolder(*arguments.adapter)} : std::nullopt};
}

ModelConfig readModel(const ModelFiles& files) {
    ModelConfig model = ModelConfig::read(files);
    std::string omitted;
    for (const std::string& part : model.spec().omitted) omitted.append(omitted.empty() ? "" : " or ").append(part);
    if (!omitted.empty())
        printMessage(formatted("{}: using only its text model, with no {}", files.base().string(), omitted));
    return model;
}

std::filesystem::path pathOf(const std::string& file) {
    return file == "-" ? "/dev/stdin" : file;
}

std::filesystem::path inputOf(const Arguments& arguments) {
    return pathOf(arguments.file);
}

std::string readWholeText(const Arguments& arguments) {
    std::string text = readTextFile(inputOf(arguments));
    std::ptrdiff_t pairs = 0;
    for (std::size_t at = text.find("\r\n"); at != std::string::npos; at = text.find("\r\n", at + 1)) ++pairs;
    if (arguments.keepLineEnds || pairs == 0) return text;
    if (pairs == std::ranges::count(text, '\n') && pairs == std::ranges::count(text, '\r')) {
        std::erase(text, '\r');
    } else {
        printMessage(inputOf(arguments).string() + ": only some lines end in CRLF, so line ends are kept as they are");
    }
    return text;
}

EncodeOptions encodeOptionsOf(const Arguments& arguments) {
    return {.addSpecialTokens = !arguments.noSpecialTokens};
}

GeneratorOptions generatorOptionsOf(const Arguments& arguments) {
    GeneratorOptions options{.context = arguments.context,
                             .sequences = arguments.sequences.value_or(1),
                             .cacheTokens = arguments.cacheTokens,
                             .chunk = arguments.chunk,
                             .replay = !arguments.noReplay,
                             .cacheQuantization = arguments.cache ? Quantization::Fp8 : Quantization::None,
                             .speculativeTokens = arguments.speculate,
                             .snapshots = arguments.snapshots};
    if (arguments.weights) options.setWeights(*arguments.weights);
    if (arguments.draft) options.draft.emplace(findModelFolder(*arguments.draft));
    return options;
}

std::optional<std::string> chatTemplateOf(const Arguments& arguments) {
    return arguments.chatTemplate ? std::optional{readTextFile(pathOf(*arguments.chatTemplate))} : std::nullopt;
}

ServiceOptions serviceOptionsOf(const Arguments& arguments) {
    return {.generator = generatorOptionsOf(arguments),
            .queue = arguments.queue.value_or(ServiceOptions::usualQueue),
            .usesGenerationConfig = !arguments.noGenerationConfig,
            .chatTemplate = chatTemplateOf(arguments)};
}

TextEncoderOptions textOptionsOf(const Arguments& arguments) {
    TextEncoderOptions options{.context = arguments.context,
                               .sequences = arguments.sequences,
                               .chunk = arguments.chunk,
                               .replay = !arguments.noReplay};
    if (arguments.weights) options.setWeights(*arguments.weights);
    return options;
}

ImageClassifierOptions imageOptionsOf(const Arguments& arguments) {
    if (arguments.context || arguments.chunk || arguments.truncate) {
        throw std::runtime_error(
            "--context, --chunk and --truncate are for text; --sequences says how many images run together");
    }
    ImageClassifierOptions options{{.batch = arguments.sequences, .replay = !arguments.noReplay}};
    if (arguments.weights) options.model.setWeights(*arguments.weights);
    if (arguments.imageMemory) options.imageMemory = *arguments.imageMemory;
    return options;
}

Budget::Budget(const Arguments& arguments, const DeviceSpec& target)
    : whole(arguments.budget.value()), headroom(arguments.headroom.value_or(driverShare(target) + ncclShare(target))) {
    if (arguments.headroom > whole) throw std::runtime_error("--headroom is more than --budget");
    // A card has a little less than the size that it is sold by.
    const bool isForOneCard = arguments.target || arguments.command == Command::Train;
    if (isForOneCard && target.type == DeviceType::Cuda && !arguments.headroom)
        whole = std::min(whole, target.memoryBytes);
}

std::string Budget::describeHeadroom() const {
    return headroom > 0 ? formatted(", and {} is left for the driver (see --headroom)", formatBytes(headroom)) : "";
}

std::string ChosenDevice::describe() const {
    const DeviceSpec& spec = context->getSpec();
    if (!spec.rank.isAlone()) return formatted("{} ({}), the first of {} ranks", name(), spec.name, spec.rank.count);
    return formatted("{} ({}){}", name(), spec.name, whyNoGpu.empty() ? "" : ", since " + whyNoGpu);
}

Json toJson(const std::vector<RankMemory>& ranks) {
    Json rows = Json::array();
    for (const auto& [device, planned, allocated, nccl] : ranks) {
        rows.push_back({{"device", toString(device)},
                        {"plannedBytes", planned},
                        {"allocatedBytes", allocated},
                        {"ncclBytes", nccl}});
    }
    return rows;
}

}  // namespace keel::cli
