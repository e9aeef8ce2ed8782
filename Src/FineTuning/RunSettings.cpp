// What a resumed run must share with the one that it goes on from.
module;

#include <algorithm>
#include <cstddef>
#include <cstdint>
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
#include "FineTuning/OutputFolder.h"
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

/// The start of each tensor is enough to tell one fine-tune from another.
std::uint64_t checksumOfModel(const WeightSource& weights, const std::string& config) {
    Checksum checksum;
    checksum.add(config);
    for (const std::string& name : weights.names()) {
        const auto [type, shape] = weights.describe(name);
        std::string start(std::min<std::size_t>(shape.elements() * sizeOf(type), 4096), '\0');
        weights.read(name, 0, std::as_writable_bytes(std::span{start}));
        checksum.add(start);
    }
    return checksum.value();
}

/// Of the files, and not of the data's tokens: a template that writes today's date must not stop a resume tomorrow.
std::uint64_t checksumOfTokenizer(const fs::path& folder) {
    Checksum checksum;
    for (const auto& [name, bytes] : readTokenizerFiles(folder)) checksum.add(name).add(bytes);
    return checksum.value();
}

}  // namespace

void recordSettings(const fs::path& path, const RunPlan& plan, const FineTuningOptions& options, const fs::path& folder,
                    const WeightSource& base) {
    const ModelTrainerOptions& model = plan.summary.options;
    const auto hex = [](std::uint64_t fingerprint) { return formatted("{:016x}", fingerprint); };
    const Json settings{{"version", settingsVersion},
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
    if (!formats::isListed(path)) return tuning::writeWhole(path, settings.dump(2) + "\n");

    const JsonValue version = formats::readJson(path)["version"];
    if (version.integer(1, INT32_MAX) != settingsVersion) version.unsupported("a newer Keel began this run");
    const Json earlier = Json::parse(readTextFile(path), nullptr, false);
    for (const auto& [key, value] : settings.items()) {
        const Json old = earlier.contains(key) ? earlier[key] : Json{};
        if (old == value) continue;
        const bool isHashed = key == "data" || key == "model" || key == "tokenizer" || key == "chatTemplate";
        formats::fail(path, isHashed ? formatted("the run began with other {} than this, so it cannot be resumed",
                                                 key == "data" ? key : "files for its " + key)
                                     : formatted("the run began with the {} {}, so it cannot be resumed with {}", key,
                                                 old.dump(), value.dump()));
    }
}

}  // namespace keel
