/// Where a folder's other files say more than its config.json does.
module;

#include <optional>
#include <string>

module Keel.Models:Amendments;

import Keel.Formats;
import :Checkpoint;
import :ModelFamily;

namespace keel {

/// A JSON merge patch for config.json, if the weights have a head of their own where it ties one, if the adapter
/// brings more tokens or other labels, or if the preprocessor chooses the size of an image. Weights that cannot be
/// opened change nothing: a footprint needs none, and a load will report them.
std::optional<std::string> findAmendments(const ModelFiles& files, const JsonValue& config, const ModelFamily& family,
                                          const ModelSpec& spec, LoadRules& rules);

/// The names of the first of the parts that the model has.
const CheckpointNames& namesOf(const ModelSpec& spec);

}  // namespace keel
