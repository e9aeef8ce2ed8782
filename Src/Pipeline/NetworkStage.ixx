module;

#include <string>
#include <vector>

#include "Pipeline/OperatorType.h"

export module Keel.Pipeline:NetworkStage;

import Keel.Graph;

export namespace keel {

/// A type of operator that runs a network on each batch. The operator's inputs and outputs are these tensors of the
/// network, whose first axis counts samples, and it runs the plan's smallest shape bucket that holds the batch.
///
/// The network must outlive the pipeline, and its context is the pipeline's to use while batches are scheduled.
OperatorType networkStage(std::string typeName, Network& network, std::vector<std::string> inputs,
                          std::vector<std::string> outputs);

}  // namespace keel
