module;

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "FineTuning/ExampleOrder.h"

module Keel.FineTuning:RunPlan;

import Keel.Compute;
import Keel.Formats;
import Keel.Models;
import Keel.Training;
import :ExampleStore;
import :FineTuner;
import :TrainingData;

namespace keel {

/// All that is settled before a run touches a device or its output.
struct RunPlan {
    static RunPlan make(const DeviceSpec& target, const ModelFiles& files,
                        const std::optional<std::filesystem::path>& data, const FineTuningOptions& options,
                        const std::vector<ModelFamily>& families, std::chrono::local_days date);

    /// At its start.
    tuning::ExampleOrder order() const;

    ModelConfig model;             ///< With its new head, if it gets one.
    std::string config;            ///< That model's config.json.
    std::chrono::local_days date;  ///< That a chat template is told.
    StoredData data;
    StoredData validation;
    FineTuningPlan summary;
};

std::string_view nameOf(Schedule schedule) noexcept;

std::chrono::local_days today();

/// What a resumed run takes over from its start.
struct RunStart {
    std::chrono::local_days date = today();
    int passes = 0;
};

/// Of the run whose settings are in this file, or of a new one if there is none.
RunStart startOfRun(const std::filesystem::path& settings);

/// All that decides a run's results but for its length, as the text of such a file.
std::string settingsOf(const RunPlan& plan, const FineTuningOptions& options, const std::filesystem::path& folder,
                       const WeightSource& base);
/// Throws std::runtime_error for the first of these settings that differs from the file's.
void requireSettings(const std::filesystem::path& path, const std::string& settings);

}  // namespace keel
