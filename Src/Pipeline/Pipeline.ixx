/// Operators on ragged batches.
module;

#include <span>
#include <vector>

#include "Pipeline/BatchOperator.h"

export module Keel.Pipeline;

export import Keel.Compute;

export namespace keel {

using keel::BatchOperator;
using keel::OutputDescription;
using keel::Workspace;

/// Sets the operator up for one batch, sizes `outputs` to suit and enqueues its work, with a dynamic scratchpad.
/// Pass the same outputs again, and it allocates and waits only for a batch that is larger than any before.
void runBatch(IExecutionContext& context, BatchOperator& batchOperator, std::span<const TensorListView> inputs,
              std::vector<TensorList>& outputs);

}  // namespace keel
