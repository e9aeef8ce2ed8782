module;

#include <string>
#include <string_view>

#include "Pipeline/PipelineGraph.h"

export module Keel.Pipeline:Serialization;

import :Pipeline;

export namespace keel {

struct SerializedPipeline {
    PipelineGraph graph;
    PipelineOptions options;
};

/// Reads DALI's format. Throws std::invalid_argument if the bytes are not a pipeline; whether Keel can run its
/// operators is found when a Pipeline is made from it.
SerializedPipeline parsePipeline(std::string_view bytes);

/// Writes DALI's format, which has no place for the stream, the caps or the graph's own types.
std::string serializePipeline(const PipelineGraph& graph, const PipelineOptions& options);

}  // namespace keel
