#pragma once

#include <cstddef>
#include <string_view>

#include "Pipeline/PipelineGraph.h"

// The limits on a pipeline's size, which the manual states.
namespace keel::pipeline {

struct Limit {
    std::size_t most;
    std::string_view what;

    /// Throws std::invalid_argument, naming the limit, if this is past it.
    void check(std::size_t found) const;
};

namespace limits {

inline constexpr int batchSize = 1 << 20;
inline constexpr int threads = 1024;
inline constexpr int depth = 1024;

inline constexpr Limit operators{16'384, "operators in a pipeline"};
inline constexpr Limit inputs{1024, "inputs of a pipeline"};
inline constexpr Limit outputs{1024, "outputs of a pipeline"};
inline constexpr Limit operatorInputs{1024, "inputs of an operator"};
inline constexpr Limit operatorOutputs{1024, "outputs of an operator"};
inline constexpr Limit nameBytes{4096, "bytes in an operator's name"};
inline constexpr Limit rank{TensorShape::maxRank, "axes in a sample"};
inline constexpr Limit expressionBytes{256, "bytes in an expression"};
/// Room for a reader's `files` and `labels` with ten million entries.
inline constexpr Limit serializedBytes{std::size_t{1} << 30, "bytes in a serialized pipeline"};
inline constexpr Limit checkpointBytes{std::size_t{64} << 20, "bytes in a checkpoint"};

}  // namespace limits

/// Throws std::invalid_argument if the graph has more of anything than the limits allow.
void checkLimits(const PipelineGraph& graph);

}  // namespace keel::pipeline
