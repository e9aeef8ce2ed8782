/// What the commands that run or plan a model share. Include it after every standard header.
#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "Cli/Arguments.h"
#include "Cli/Output.h"
#include "Cli/Results.h"

import Keel;

namespace keel::cli {

ModelFiles filesOf(const Arguments& arguments, const std::string& model);
ModelFiles filesOf(const Arguments& arguments);
/// Also tells the user of any parts of the folder that are left out.
ModelConfig readModel(const ModelFiles& files);

/// "-" is standard input.
std::filesystem::path pathOf(const std::string& file);
/// Of --file or --prompt-file.
std::filesystem::path inputOf(const Arguments& arguments);
/// The file as one text. If all its lines end in CRLF, they are Windows' doing and no part of it.
std::string readWholeText(const Arguments& arguments);

EncodeOptions encodeOptionsOf(const Arguments& arguments);
GeneratorOptions generatorOptionsOf(const Arguments& arguments);
std::optional<std::string> chatTemplateOf(const Arguments& arguments);
ServiceOptions serviceOptionsOf(const Arguments& arguments);
TextEncoderOptions textOptionsOf(const Arguments& arguments);
ImageClassifierOptions imageOptionsOf(const Arguments& arguments);

/// What --budget and --headroom say.
struct Budget {
    Budget(const Arguments& arguments, const DeviceSpec& target);

    std::size_t usable() const { return whole > headroom ? whole - headroom : 0; }
    /// To end a sentence about what does not fit.
    std::string describeHeadroom() const;

    std::size_t whole;
    std::size_t headroom;
};

/// The device that was asked for, or the first of them. Under a launcher it is this rank's.
struct ChosenDevice {
    explicit ChosenDevice(const Arguments& arguments);

    std::string name() const { return toString(context->getDeviceId()); }
    std::string describe() const;

    std::string whyNoGpu;
    std::shared_ptr<IExecutionContext> context;
};

Json toJson(const std::vector<RankMemory>& ranks);

/// Gives `load` a callback that draws its progress, and returns what it makes.
template <class Load>
auto withProgress(const Load& load) {
    ProgressBar progress{"loading"};
    return load([&progress](std::size_t done, std::size_t total) { progress.show(done, total); });
}

}  // namespace keel::cli
