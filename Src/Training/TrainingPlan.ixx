/// A trainer's graphs, and what is known of them with no device.
module;

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

module Keel.Training:TrainingPlan;

import Keel.Graph;
import :Bucket;
import :Trainer;

namespace keel {

// The trainer's own tensors.
inline constexpr std::string_view settingsName = "keel.settings";
inline constexpr std::string_view outcomeName = "keel.outcome";
inline constexpr std::string_view validationLossName = "keel.loss";

/// A weight's part, as a file holds it.
struct StoredWeight {
    enum class Kind : std::uint8_t { Frozen, Trained, Moment };

    Kind kind = Kind::Frozen;  ///< A statistic that the forward pass updates counts as trained.
    TensorShape shape;
    float mean = 0;
    float deviation = 0;
    std::vector<std::string> derivedFrom;
};

using StoredWeightsByName = std::map<std::string, StoredWeight, std::less<>>;

/// The first graph runs a micro-batch. Unless gradients accumulate, it updates the weights too.
struct TrainingPlan {
    Plan plan;
    TrainingFootprint footprint;
    std::optional<std::size_t> updateGraph;
    std::optional<std::size_t> validationGraph;
    StoredWeightsByName stored;
    std::vector<std::string> states;          ///< Those that last from step to step. The first graph has them all.
    std::vector<std::string> momentPrefixes;  ///< Of their stored names.
    std::vector<Bucket> buckets;              ///< None on a lone rank.
};

TrainingPlan planTraining(const DeviceSpec& target, const LossBuilder& loss, const TrainerOptions& options);

}  // namespace keel
