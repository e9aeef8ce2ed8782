// What a resumed run must share with the one that it goes on from.
module;

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <ctime>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "Common/Format.h"
#include "Formats/Support/File.h"
#include "Formats/Support/JsonFile.h"
#include "Training/Checksum.h"

module Keel.FineTuning;

import Keel.Compute;
import Keel.Formats;
import Keel.Graph;
import Keel.Models;
import Keel.Training;
import :RunPlan;
import :TunedModel;

namespace keel {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

constexpr int settingsVersion = 1;

/// A quick look, at the start of each tensor. A checkpoint has the sum of all the weights that it does not hold.
std::uint64_t checksumOfModel(const WeightSource& weights, const std::string& config) {
    Checksum checksum;
    checksum.add(config);
    for (const std::string& name : weights.names()) {
        const auto [type, shape, byteFormat] = weights.describe(name);
        std::string start(std::min<std::size_t>(shape.elements() * sizeOf(type), 4096), '\0');
        weights.read(name, 0, std::as_writable_bytes(std::span{start}));
        checksum.add(start);
    }
    return checksum.value();
}

std::uint64_t checksumOfTokenizer(const fs::path& folder) {
    Checksum checksum;
    for (const auto& [name, bytes] : readTokenizerFiles(folder)) checksum.add(name).add(bytes);
    return checksum.value();
}

std::chrono::local_days dateOf(const std::tm& time) {
    return std::chrono::local_days{std::chrono::year{1900 + time.tm_year} / (1 + time.tm_mon) / time.tm_mday};
}

std::string textOf(std::chrono::local_days day) {
    const std::chrono::year_month_day date{day};
    return formatted("{:04}-{:02}-{:02}", int{date.year()}, unsigned{date.month()}, unsigned{date.day()});
}

JsonValue readSettings(const fs::path& path) {
    JsonValue settings = formats::readJson(path);
    const JsonValue version = settings["version"];
    if (version.integer(1, INT32_MAX) != settingsVersion) version.unsupported("a newer Keel began this run");
    return settings;
}

}  // namespace

std::chrono::local_days today() {
    const std::time_t now = std::time(nullptr);
    std::tm local{};
    localtime_r(&now, &local);
    return dateOf(local);
}

RunStart startOfRun(const fs::path& settings) {
    if (!formats::isListed(settings)) return {};
    const JsonValue earlier = readSettings(settings);
    const auto passes = static_cast<int>(earlier["passes"].integer(1, INT32_MAX, 0));
    const JsonValue date = earlier["date"];
    if (!date.exists()) return {.passes = passes};
    std::tm time{};
    if (strptime(std::string{date.text()}.c_str(), "%Y-%m-%d", &time) == nullptr || textOf(dateOf(time)) != date.text())
        date.expected("a date such as 2030-01-31");
    return {dateOf(time), passes};
}

std::string settingsOf(const RunPlan& plan, const FineTuningOptions& options, const fs::path& folder,
                       const WeightSource& base) {
    const ModelTrainerOptions& model = plan.summary.options;
    const auto hex = [](std::uint64_t fingerprint) { return formatted("{:016x}", fingerprint); };
    const Json settings{{"version", settingsVersion},
                        {"date", textOf(plan.date)},
                        {"data", hex(plan.data.fingerprint)},
                        {"labels", plan.summary.labels},
                        {"model", hex(checksumOfModel(base, plan.config))},
                        {"tokenizer", hex(checksumOfTokenizer(folder))},
                        {"chatTemplate", hex(Checksum{}.add(options.chatTemplate.value_or("")).value())},
                        {"type", toString(model.type.value())},
                        {"quantization", toString(model.quantization)},
                        {"context", model.context.value()},
                        {"chunk", model.chunk.value()},
                        {"examples", model.examples.value()},
                        {"passes", model.passes},
                        {"loraRank", model.loraRank},
                        {"loraAlpha", model.loraAlpha.value_or(0)},
                        {"loraLayers", model.loraLayers},
                        {"dropout", model.dropout},
                        {"seed", model.seed},
                        {"learningRate", model.optimizer.learningRate},
                        {"schedule", nameOf(options.schedule)},
                        {"warmupSteps", options.warmupSteps ? Json(*options.warmupSteps) : Json("default")},
                        {"weightDecay", options.weightDecay},
                        {"clipNorm", options.clipNorm}};
    return settings.dump(2) + "\n";
}

void requireSettings(const fs::path& path, const std::string& settings) {
    readSettings(path);
    const Json present = Json::parse(settings);
    const Json earlier = Json::parse(readTextFile(path), nullptr, false);
    for (const auto& [key, value] : present.items()) {
        const Json old = earlier.contains(key) ? earlier[key] : Json{};
        if (old == value || (key == "date" && old.is_null())) continue;  // The first runs had no date.
        const bool isHashed = key == "data" || key == "model" || key == "tokenizer" || key == "chatTemplate";
        formats::fail(path, isHashed ? formatted("the run began with other {} than this, so it cannot be resumed",
                                                 key == "data" ? key : "files for its " + key)
                                     : formatted("the run began with the {} {}, so it cannot be resumed with {}", key,
                                                 old.dump(), value.dump()));
    }
}

}  // namespace keel
