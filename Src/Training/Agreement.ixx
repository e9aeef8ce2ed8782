module;

#include <cstdint>

module Keel.Training:Agreement;

import Keel.Graph;
import :CheckpointFile;
import :Trainer;
import :TrainingPlan;

namespace keel {

/// Throws std::invalid_argument on every rank, naming a difference, unless all would train the same weights in the
/// same way, after the same number of steps. Their batches may differ in size.
void agreeOnTraining(IExecutionContext& context, const TrainingPlan& plan, const TrainerOptions& options,
                     const RunIdentity& run, const WeightSource& start, std::int64_t steps);

}  // namespace keel
