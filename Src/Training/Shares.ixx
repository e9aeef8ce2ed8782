/// Between tensors as files hold them and the ranks' shares of buckets. So a checkpoint knows nothing of ranks.
module;

#include <memory>

module Keel.Training:Shares;

import Keel.Graph;
import :TrainingPlan;

namespace keel {

/// The stored tensors, and beside them this rank's shares, for which it reads no more than it needs. Its arguments must
/// outlive it.
std::unique_ptr<WeightSource> withShares(const WeightSource& stored, const TrainingPlan& plan);

/// The network's stored weights, with masters and moments put together from all ranks' shares as they are read.
std::unique_ptr<WeightSource> gatherShares(const Network& network, const TrainingPlan& plan);

}  // namespace keel
