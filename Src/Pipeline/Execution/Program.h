#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "Pipeline/PipelineGraph.h"

namespace keel::pipeline {

/// The device stage has all that touches the GPU, and all that follows from that.
enum class StageKind : std::uint8_t { Host, Device };

/// A graph that has been checked, with its names resolved and its copies between host and GPU added.
struct Program {
    enum class Role : std::uint8_t { Plain, Split, Merge };

    struct Node {
        OperatorSpec spec;
        OperatorType type;
        StageKind stage = StageKind::Host;
        std::size_t index = 0;  ///< Among the graph's operators.
        bool isTransfer = false;
        Role role = Role::Plain;
        std::vector<std::size_t> inputs;
        std::vector<std::size_t> argumentInputs;
        std::vector<std::size_t> outputs;

        bool isInput() const { return !type.make; }
        bool needsThreads() const { return !isInput() && !isTransfer && spec.backend != Backend::Gpu; }
    };

    struct Value {
        StageKind stage = StageKind::Host;
        MemoryKind memory = MemoryKind::Host;
        bool crossesStages = false;
        bool isOutput = false;
        int nesting = 0;  ///< How many conditionals it is inside.

        bool staysInStage() const { return !crossesStages && !isOutput; }
    };

    /// Throws std::invalid_argument, naming the operator and the cause.
    explicit Program(const PipelineGraph& graph);

    /// The first that is in the device stage, or null.
    const Node* firstOnGpu() const;

    std::vector<Node> nodes;
    std::vector<Value> values;
    std::vector<std::size_t> outputs;
};

}  // namespace keel::pipeline
