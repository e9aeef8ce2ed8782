module Keel.Models:Checkpoint;

import Keel.Graph;
import :ModelFamily;

namespace keel {

/// Binds a model's plan to a checkpoint, under any of the names that transformers has saved its tensors by. Throws
/// std::runtime_error if a block holds a tensor that the plan would leave unused, or if tied embeddings differ.
Network bindCheckpoint(IExecutionContext& context, const CheckpointNames& names, const Plan& plan,
                       const WeightsView& weights, const NetworkOptions& options);

}  // namespace keel
