module;

#include <filesystem>

export module Keel.Formats:SamplingDefaults;

import Keel.Compute;

export namespace keel {

/// How generation_config.json, or without one config.json, says to pick tokens: greedily unless it asks for sampling.
/// Any setting that would change the result and that Sampling cannot express is an error that names it.
Sampling readSamplingDefaults(const std::filesystem::path& folder);

}  // namespace keel
