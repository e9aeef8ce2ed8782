#pragma once

#include <optional>
#include <vector>

#include "Pipeline/BatchOperator.h"
#include "Pipeline/Kernels/Jpeg/Jpeg.h"

namespace keel::pipeline {

/// Uploads the samples that are baseline JPEGs to scratch memory, and locates their blocks. Any other sample, and any
/// with a sign of damage, has no scan. It waits for the stream, to know which.
std::vector<std::optional<kernels::JpegScan>> locateJpegScans(const Workspace& workspace);

}  // namespace keel::pipeline
