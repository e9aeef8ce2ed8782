// Each family is asked by reading a configuration with it, so the table cannot drift from what loads.

#include "Cli/Families.h"

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "Common/Format.h"

import Keel;

namespace keel::cli {
namespace {

ModelSpec specOf(const ModelFamily& family, std::string_view task) {
    return ModelConfig::fromJson(formatted(R"({{"model_type": "{}", "architectures": ["{}{}"]}})",
                                           family.modelTypes.front(), family.classPrefixes.front(), task))
        .spec();
}

std::string joined(const std::vector<std::string>& words) {
    std::string text;
    for (const std::string& word : words) text.append(text.empty() ? "" : ", ").append(word);
    return text;
}

std::vector<std::string> tasksOf(const ModelFamily& family) {
    const ModelSpec plain = specOf(family, "Model");
    const auto hasLabels = [](const auto& part) { return part && !part->labels.names.empty(); };
    std::vector<std::string> tasks;
    if (plain.decoder) tasks.emplace_back("generate");
    if (plain.textEncoder || (plain.decoder && plain.decoder->head.norm)) tasks.emplace_back("embed");
    if (hasLabels(specOf(family, "ForSequenceClassification").textEncoder)) tasks.emplace_back("classify, rerank");
    if (hasLabels(specOf(family, "ForTokenClassification").textEncoder)) tasks.emplace_back("find entities");
    if (plain.imageEncoder && plain.imageEncoder->embed) tasks.emplace_back("embed images");
    if (hasLabels(specOf(family, "ForImageClassification").imageEncoder)) tasks.emplace_back("classify images");
    return tasks;
}

}  // namespace

std::string tableOfFamilies() {
    std::string table = "FAMILIES, by the model_type in config.json:\n";
    for (const ModelFamily& family : builtInFamilies())
        table += formatted("  {:<37}{}\n", joined(family.modelTypes), joined(tasksOf(family)));
    return table;
}

}  // namespace keel::cli
