#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "Pipeline/PipelineGraph.h"

namespace keel::pipeline {

/// Where a pipeline stands between two batches.
struct Checkpoint {
    std::uint64_t fingerprint = 0;
    std::uint64_t seed = 0;
    std::uint64_t samples = 0;                  ///< In the batches so far.
    std::map<std::string, std::string> states;  ///< By the operator's name, for those that have one.
    std::string userData;

    bool operator==(const Checkpoint&) const = default;
};

/// Tells apart pipelines whose batches differ. Where their operators run makes no difference.
std::uint64_t fingerprintOf(const PipelineGraph& graph, int maxBatchSize);

std::string encodeCheckpoint(const Checkpoint& checkpoint);
/// Throws std::invalid_argument, saying whether the bytes are no checkpoint, a damaged one or a later version's.
Checkpoint decodeCheckpoint(std::string_view bytes);

}  // namespace keel::pipeline
