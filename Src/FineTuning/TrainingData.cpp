module;

#include <strings.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <iterator>
#include <memory>
#include <new>
#include <nlohmann/json.hpp>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "Common/Require.h"
#include "Formats/Support/File.h"
#include "Formats/Support/JsonFile.h"
#include "Training/Checksum.h"

module Keel.FineTuning;

import Keel.Chat;
import Keel.Formats;
import Keel.Models;
import :ExampleReaders;

namespace keel {
namespace {

std::string summaryOf(std::span<const std::string> problems) {
    constexpr std::size_t shown = 10;
    std::string summary;
    for (const std::string& problem : problems.first(std::min(problems.size(), shown)))
        summary.append(summary.empty() ? "" : "\n").append(problem);
    return problems.size() > shown ? formatted("{}\nand {} more", summary, problems.size() - shown) : summary;
}

/// Files that are joined end to end keep their byte order marks.
std::string_view contentOf(std::string_view line) {
    if (constexpr std::string_view mark = "\xEF\xBB\xBF"; line.starts_with(mark)) line.remove_prefix(mark.size());
    return line.substr(std::min(line.find_first_not_of(" \t"), line.size()));
}

bool startsObject(std::string_view line) {
    line = contentOf(line);
    return line.starts_with('{') && contentOf(line.substr(1)).starts_with('"');
}

bool startsDocument(std::string_view line) {
    return line == "[" || line == "{" || (line.starts_with('[') && startsObject(line.substr(1)));
}

/// A pipe can be read only once, so the lines are kept.
class DataFile {
public:
    explicit DataFile(std::filesystem::path path) : path_(std::move(path)) {
        LineReader reader{path_};
        for (std::vector<std::string> more; !(more = reader.read(std::size_t{1} << 20)).empty();)
            std::ranges::move(more, std::back_inserter(lines_));
        if (firstContent().empty()) formats::fail(path_, "has no text to learn from");
        if (startsDocument(firstContent()) && (!isNamed(".txt") || nlohmann::json::accept(text())))
            formats::fail(path_, "is one JSON document; expected JSON Lines, with a whole object on each line");
    }

    bool isJsonLines() const {
        if (isNamed(".jsonl") || isNamed(".ndjson") || isNamed(".json")) return true;
        // Prose may start with a brace, and an editor may add ".txt" to any name.
        const auto isRecord = [](const std::string& line) {
            return startsObject(line) && nlohmann::json::accept(line);
        };
        return startsObject(firstContent()) && (!isNamed(".txt") || std::ranges::any_of(lines_, isRecord));
    }

    std::string text() const {
        std::string text;
        for (const std::string& line : lines_) text.append(line).append("\n");
        return text;
    }

    std::uint64_t fingerprint() const {
        Checksum checksum;
        for (const std::string& line : lines_) checksum.add(line).add("\n");
        return checksum.value();
    }

    /// Goes on past a bad line, and returns what was wrong with each.
    std::vector<std::string> forEachRecord(const std::function<void(const JsonValue&, std::string_view)>& use) const {
        std::vector<std::string> problems;
        for (std::size_t index = 0; index < lines_.size(); ++index) {
            const std::string_view line = contentOf(lines_[index]);
            if (line.empty()) continue;
            const std::string origin = formatted("{}, line {}", path_.string(), index + 1);
            try {
                use(formats::parseJson(line, origin), line);
            } catch (const std::bad_alloc&) {
                throw;
            } catch (const std::exception& error) {
                const std::string problem = error.what();
                problems.push_back(problem.starts_with(origin) ? problem : formatted("{}: {}", origin, problem));
            }
        }
        return problems;
    }

private:
    bool isNamed(const char* extension) const { return strcasecmp(path_.extension().c_str(), extension) == 0; }

    std::string_view firstContent() const {
        const auto found =
            std::ranges::find_if(lines_, [](const std::string& line) { return !contentOf(line).empty(); });
        return found != lines_.end() ? contentOf(*found) : std::string_view{};
    }

    std::filesystem::path path_;
    std::vector<std::string> lines_;
};

ClassLabels labelsOf(const DataFile& file, const ModelConfig& model) {
    std::vector<JsonValue> found;
    file.forEachRecord([&](const JsonValue& record, std::string_view) { found.push_back(record["label"]); });
    return ClassifierReader::labelsFor(model, found);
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

TrainingData TrainingData::read(const std::filesystem::path& path, const ModelFiles& files, const ModelConfig& model,
                                const DataOptions& options) {
    require(model.isDecoder() || model.isTextEncoder(), "expected a model of text, found a {} model", model.modelType);
    const std::int64_t context = options.context.value_or(model.contextLimit);
    const std::int64_t piece = std::min(options.piece.value_or(context), context);
    require(piece > 0, "expected room for one token or more, found {}", piece);
    const DataFile file{path};
    TrainingData data{.labels = options.labels, .fingerprint = file.fingerprint()};
    std::vector<std::string> problems;

    if (model.generatesByDefault() && data.labels.names.empty()) {
        const DecoderReader reader{files, model, context, options.chatTemplate};
        if (file.isJsonLines()) {
            problems = file.forEachRecord([&](const JsonValue& record, std::string_view line) {
                std::ranges::move(reader.read(record, line), std::back_inserter(data.examples));
            });
        } else {
            data.examples = reader.cut(file.text(), piece);
        }
    } else {
        require(!options.chatTemplate, "a classifier has no use for a chat template");
        if (!file.isJsonLines()) formats::fail(path, "is plain text; a classifier needs JSON Lines of text and label");
        if (data.labels.names.empty()) data.labels = labelsOf(file, model);
        const ClassifierReader reader{files, model, context, data.labels};
        problems = file.forEachRecord(
            [&](const JsonValue& record, std::string_view) { data.examples.push_back(reader.read(record)); });
    }
    if (!problems.empty()) throw DataError{std::move(problems)};
    if (data.examples.empty()) formats::fail(path, "has no text to learn from");
    return data;
}

}  // namespace keel
