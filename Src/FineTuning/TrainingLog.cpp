module;

#include <cerrno>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <limits>
#include <memory>
#include <optional>
#include <sstream>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "FineTuning/LossChart.h"
#include "Formats/Support/File.h"
#include "Formats/Support/JsonFile.h"
#include "Formats/Support/Text.h"

module Keel.FineTuning;

import Keel.Training;
import :TrainingLog;

namespace keel {
namespace {

/// JSON has no number that is not finite.
std::string toJson(float number) {
    return std::isfinite(number) ? formatted("{}", number) : "null";
}

float floatIn(const JsonValue& line, const char* key) {
    return static_cast<float>(line.optional(key).number(-HUGE_VAL, HUGE_VAL, std::nan("")));
}

StepRecord recordIn(const JsonValue& line) {
    StepRecord record{{floatIn(line, "loss"), floatIn(line, "gradientNorm"), line["learningRate"].number(0, HUGE_VAL),
                       line["skipped"].boolean(false)},
                      line["tokens"].integer(0, std::numeric_limits<std::int64_t>::max())};
    if (line["validationLoss"].exists()) record.validationLoss = floatIn(line, "validationLoss");
    return record;
}

}  // namespace

TrainingLog::TrainingLog(std::optional<std::filesystem::path> path, std::string text)
    : path_(std::move(path)), text_(std::move(text)) {
    std::istringstream lines{text_};
    for (std::string line; std::getline(lines, line);)
        records_.push_back(recordIn(formats::parseJson(line, "the checkpoint's log")));
    if (path_) formats::writeText(*path_, text_);
}

void TrainingLog::add(const StepRecord& record) {
    const auto& [loss, gradientNorm, learningRate, skipped] = record.result;
    const std::string line =
        formatted(R"({{"step":{},"loss":{},"gradientNorm":{},"learningRate":{},"tokens":{}{}{}}})"
                  "\n",
                  records_.size() + 1, toJson(loss), toJson(gradientNorm), learningRate, record.tokens,
                  record.validationLoss ? R"(,"validationLoss":)" + toJson(*record.validationLoss) : "",
                  skipped ? R"(,"skipped":true)" : "");
    text_ += line;
    records_.push_back(record);
    if (path_ && !(std::ofstream{*path_, std::ios::app} << line << std::flush))
        formats::fail(*path_, "cannot be written: " + std::generic_category().message(errno));
}

std::string TrainingLog::chart(std::int64_t steps) const {
    std::vector<tuning::LossPoint> training;
    std::vector<tuning::LossPoint> validation;
    for (const StepRecord& record : records_) {
        const auto step = static_cast<double>(training.size() + 1);
        training.push_back({step, record.result.loss});
        if (record.validationLoss) validation.push_back({step, *record.validationLoss});
    }
    return tuning::drawLosses(std::move(training), std::move(validation), steps);
}

}  // namespace keel
