#pragma once

#include <optional>
#include <vector>

#include "Pipeline/BatchOperator.h"
#include "Pipeline/Codecs/BaselineJpeg.h"

namespace keel::pipeline {

/// Finds the samples that are baseline JPEGs with no sign of damage. Only these may go to nvJPEG, which does not notice
/// damage. The GPU checks their Huffman codes, and the stream is idle when this returns.
std::vector<std::optional<image::BaselineJpeg>> validateJpegs(const Workspace& workspace);

}  // namespace keel::pipeline
