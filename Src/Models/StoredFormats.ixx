module;

#include <functional>
#include <map>
#include <string>

module Keel.Models:StoredFormats;

import Keel.Graph;
import :Checkpoint;
import :ModelConfig;
import :ModelFamily;

namespace keel {

/// The format of each of a checkpoint's quantized matrices, and of its stacks of experts.
PoliciesByName formatsIn(const Checkpoint& checkpoint);

/// The policy that leaves each matrix as the model's folder has it. Without the weights it goes by config.json.
PolicyByName storedPolicy(const ModelConfig& model, const CheckpointNames& names);

}  // namespace keel
