#pragma once

#include <optional>
#include <vector>

#include "Pipeline/BatchOperator.h"
#include "Pipeline/Codecs/BaselineJpeg.h"

namespace keel::pipeline {

/// Those samples that are baseline JPEGs with no sign of damage, which a decoder that notices none can be trusted
/// with. The GPU checks their codes, and the stream is idle when this returns.
std::vector<std::optional<image::BaselineJpeg>> validateJpegs(const Workspace& workspace);

}  // namespace keel::pipeline
