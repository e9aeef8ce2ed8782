#include "FineTuning/DataFile.h"

#include <strings.h>

#include <algorithm>
#include <exception>
#include <memory>
#include <new>
#include <nlohmann/json.hpp>
#include <system_error>
#include <tuple>
#include <utility>

#include "Common/Require.h"
#include "Formats/Support/File.h"
#include "Formats/Support/JsonFile.h"

import Keel.Formats;

namespace keel::tuning {
namespace {

constexpr std::uint64_t maxFileBytes = std::uint64_t{4} << 30;
constexpr std::size_t maxRecordBytes = std::size_t{32} << 20;
constexpr std::size_t mostProblems = 10'000;
constexpr std::size_t batchBytes = std::size_t{1} << 20;

void requireWithinLimit(const std::filesystem::path& path, std::uint64_t bytes) {
    if (bytes > maxFileBytes)
        formats::fail(path, formatted("is past the limit of {} GiB for training data", maxFileBytes >> 30));
}

/// Files that are joined end to end keep their byte order marks.
std::string_view contentOf(std::string_view line) {
    if (constexpr std::string_view mark = "\xEF\xBB\xBF"; line.starts_with(mark)) line.remove_prefix(mark.size());
    return line.substr(std::min(line.find_first_not_of(" \t"), line.size()));
}

/// Removes a batch's first line, and returns its content.
std::string_view takeLine(std::string_view& batch) {
    const std::size_t end = batch.find('\n');
    return contentOf(std::exchange(batch, batch.substr(end + 1)).substr(0, end));
}

bool startsObject(std::string_view line) {
    line = contentOf(line);
    return line.starts_with('{') && contentOf(line.substr(1)).starts_with('"');
}

bool startsDocument(std::string_view line) {
    return line == "[" || line == "{" || (line.starts_with('[') && startsObject(line.substr(1)));
}

/// The start of a longer text passes if nothing is wrong with it but its end.
bool isJson(std::string_view text, bool isWhole) try {
    std::ignore = nlohmann::json::parse(text);
    return true;
} catch (const nlohmann::json::parse_error& error) {
    return !isWhole && error.byte > text.size();
} catch (const nlohmann::json::exception&) {
    return false;
}

}  // namespace

DataFile::DataFile(std::filesystem::path path)
    : path_(std::move(path)),
      readLines_([reader = std::make_shared<LineReader>(path_)] { return reader->read(batchBytes); }) {
    if (std::error_code ignored; is_regular_file(path_, ignored)) requireWithinLimit(path_, file_size(path_));

    std::string start;  // With no blank lines.
    bool hasRecord = false;
    visitBatches(Pass::Early, [&](std::string_view batch) {
        while (!batch.empty() && start.size() < batchBytes) {
            const std::string_view line = takeLine(batch);
            if (line.empty()) continue;
            hasRecord = hasRecord || (startsObject(line) && nlohmann::json::accept(line));
            start.append(line.substr(0, batchBytes)).append(line.size() > batchBytes ? "" : "\n");
        }
        return start.size() < batchBytes;
    });
    if (start.empty()) formats::fail(path_, "has no text to learn from");

    // Prose may start with a brace, and an editor may add ".txt" to any name.
    const std::string_view first = std::string_view{start}.substr(0, start.find('\n'));
    if (startsDocument(first) && (!isNamed(".txt") || isJson(start, start.size() < batchBytes)))
        formats::fail(path_, "is one JSON document; expected JSON Lines, with a whole object on each line");
    isJsonLines_ = isNamed(".jsonl") || isNamed(".ndjson") || isNamed(".json") ||
                   (startsObject(first) && (!isNamed(".txt") || hasRecord));
}

void DataFile::forEachBatch(const std::function<void(std::string_view)>& use) {
    visitBatches(Pass::Last, [&](std::string_view batch) {
        use(batch);
        return true;
    });
}

std::vector<std::string> DataFile::forEachRecord(Pass pass, const UseRecord& use) {
    std::vector<std::string> problems;
    std::size_t number = 0;
    visitBatches(pass, [&](std::string_view batch) {
        while (!batch.empty()) {
            ++number;
            const std::string_view line = takeLine(batch);
            if (line.empty()) continue;
            const std::string origin = formatted("{}, line {}", path_.string(), number);
            if (problems.size() == mostProblems) {
                problems.push_back(formatted("{}: reading stopped here, after {} bad lines", origin, mostProblems));
                return false;
            }
            try {
                require(line.size() <= maxRecordBytes, "it is past the limit of {} MiB", maxRecordBytes >> 20);
                use(formats::parseJson(line, origin), line);
            } catch (const std::bad_alloc&) {
                throw;
            } catch (const std::exception& error) {
                const std::string problem = error.what();
                problems.push_back(problem.starts_with(origin) ? problem : formatted("{}: {}", origin, problem));
            }
        }
        return true;
    });
    return problems;
}

bool DataFile::readBatch() {
    const std::vector<std::string> lines = readLines_();
    if (lines.empty()) return false;
    std::size_t bytes = 0;
    for (const std::string& line : lines) bytes += line.size() + 1;
    requireWithinLimit(path_, (bytesRead_ += bytes) - 1);  // The last line may have had no end.

    std::string& batch = batches_.emplace_back();
    batch.reserve(bytes);
    for (const std::string& line : lines) {
        checksum_.add(line).add("\n");
        batch.append(line).append("\n");
    }
    return true;
}

void DataFile::visitBatches(Pass pass, const std::function<bool(std::string_view)>& goesOn) {
    for (std::size_t next = 0; (next < batches_.size() || readBatch()) && goesOn(batches_[next]);) {
        if (pass == Pass::Last) {
            batches_.pop_front();
        } else {
            ++next;
        }
    }
}

bool DataFile::isNamed(const char* extension) const {
    return strcasecmp(path_.extension().c_str(), extension) == 0;
}

}  // namespace keel::tuning
