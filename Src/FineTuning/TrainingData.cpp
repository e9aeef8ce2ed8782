module;

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Require.h"
#include "FineTuning/DataFile.h"
#include "Formats/Support/File.h"

module Keel.FineTuning;

import Keel.Chat;
import Keel.Formats;
import Keel.Models;
import :ExampleReaders;
import :ExampleStore;

namespace keel {
namespace {

std::string summaryOf(std::span<const std::string> problems) {
    constexpr std::size_t shown = 10;
    std::string summary;
    for (const std::string& problem : problems.first(std::min(problems.size(), shown)))
        summary.append(summary.empty() ? "" : "\n").append(problem);
    return problems.size() > shown ? formatted("{}\nand {} more", summary, problems.size() - shown) : summary;
}

using Pass = tuning::DataFile::Pass;

ClassLabels labelsOf(tuning::DataFile& file, const ModelConfig& model) {
    LabelSurvey survey;
    file.forEachRecord(Pass::Early, [&](const JsonValue& record, std::string_view) { survey.add(record["label"]); });
    return survey.labelsFor(model);
}

}  // namespace

DataError::DataError(std::vector<std::string> problems)
    : std::runtime_error(summaryOf(problems)),
      problems_(std::make_shared<const std::vector<std::string>>(std::move(problems))) {}

void requireReadable(std::span<const std::int32_t> ids, std::int64_t context, std::int64_t vocabulary) {
    require(std::ssize(ids) <= context, "it is too long: it has {} tokens, and the context is {}", ids.size(), context);
    const auto stray = std::ranges::find_if(ids, [&](std::int32_t id) { return id < 0 || id >= vocabulary; });
    if (stray != ids.end()) refuse("it has the token {}, and the model's vocabulary is {}", *stray, vocabulary);
}

StoredData StoredData::read(const std::filesystem::path& path, const ModelFiles& files, const ModelConfig& model,
                            const DataOptions& options) {
    require(model.isDecoder() || model.isTextEncoder(), "expected a model of text, found a {} model", model.modelType);
    const std::int64_t context = options.context.value_or(model.contextLimit);
    const std::int64_t piece = std::min(options.piece.value_or(context), context);
    require(piece > 0, "expected room for one token or more, found {}", piece);
    tuning::DataFile file{path};
    StoredData data{.labels = options.labels};
    std::vector<std::string> problems;

    if (model.generatesByDefault() && data.labels.names.empty()) {
        const DecoderReader reader{files, model, context, options};
        if (file.isJsonLines()) {
            problems = file.forEachRecord(Pass::Last, [&](const JsonValue& record, std::string_view line) {
                for (const Example& example : reader.read(record, line)) data.examples.add(example);
            });
        } else {
            reader.cut(file, piece, data.examples);
        }
    } else {
        require(!options.chatTemplate, "a classifier has no use for a chat template");
        if (!file.isJsonLines()) formats::fail(path, "is plain text; a classifier needs JSON Lines of text and label");
        if (data.labels.names.empty()) data.labels = labelsOf(file, model);
        const ClassifierReader reader{files, model, context, data.labels};
        problems = file.forEachRecord(
            Pass::Last, [&](const JsonValue& record, std::string_view) { data.examples.add(reader.read(record)); });
    }
    if (!problems.empty()) throw DataError{std::move(problems)};
    if (data.examples.size() == 0) formats::fail(path, "has no text to learn from");
    data.fingerprint = file.fingerprint();
    return data;
}

TrainingData TrainingData::read(const std::filesystem::path& path, const ModelFiles& files, const ModelConfig& model,
                                const DataOptions& options) {
    const StoredData stored = StoredData::read(path, files, model, options);
    TrainingData data{.labels = stored.labels, .fingerprint = stored.fingerprint};
    data.examples.reserve(stored.examples.size());
    for (std::size_t index = 0; index < stored.examples.size(); ++index)
        data.examples.push_back(stored.examples[index]);
    return data;
}

}  // namespace keel
