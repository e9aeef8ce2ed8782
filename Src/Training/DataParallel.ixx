/// The nodes of a step on several ranks. Each rank has all of the weights, but only its share of each bucket's
/// gradients, masters and moments: the second stage of ZeRO.
module;

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

module Keel.Training:DataParallel;

import Keel.Graph;
import :Bucket;
import :Optimizer;
import :OptimizerNodes;
import :Trainer;

namespace keel {

/// Adds the backward pass, and the reductions that run beside it. `onShare` is given this rank's share of the sum of
/// each bucket's gradients, in the order of the buckets that this returns.
std::vector<Bucket> reduceGradients(const Value& loss, std::span<const TrainableWeight> parameters,
                                    const TrainerOptions& options, const std::function<void(const Value&)>& onShare);

/// Updates this rank's share of each bucket's masters, and gives every rank the new weights.
void updateShares(const Optimizer& optimizer, std::span<const Bucket> buckets, std::span<const Update> shares,
                  const Value& outcome);

Value meanOverRanks(const Value& x);
/// Each rank's forward pass has moved them by its own batch.
void averageStatistics(Graph& graph, std::span<const KeptTensor> statistics);

}  // namespace keel
