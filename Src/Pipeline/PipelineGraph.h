#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "Pipeline/OperatorType.h"

namespace keel {

/// What the batches of an input or an output must be. What is left unset may be anything.
struct BatchDeclaration {
    std::optional<DType> type;
    std::optional<int> rank;
    std::string layout;

    bool operator==(const BatchDeclaration&) const = default;
};

struct PipelineOutput {
    Edge edge;
    BatchDeclaration declared;

    bool operator==(const PipelineOutput&) const = default;
};

/// What a pipeline does. It is plain data, which is checked when a pipeline is made from it.
struct PipelineGraph {
    std::vector<OperatorSpec> operators;  ///< Producers come before their consumers.
    std::vector<PipelineOutput> outputs;
    std::vector<OperatorType> types;  ///< Besides the built-in ones: the application's own, or a plugin's.

    /// Adds an operator, on the GPU if an input is. Two arguments are taken as in DALI: "device" places it, and "name"
    /// names it. A graph's operators are numbered otherwise.
    Edge add(std::string type, std::vector<Edge> inputs = {}, OperatorArguments arguments = {}) {
        return addWithOutputs(1, std::move(type), std::move(inputs), std::move(arguments)).front();
    }

    /// The same for an operator with several outputs.
    template <std::size_t Outputs>
    std::array<Edge, Outputs> add(std::string type, std::vector<Edge> inputs = {}, OperatorArguments arguments = {}) {
        std::array<Edge, Outputs> edges;
        std::ranges::move(addWithOutputs(Outputs, std::move(type), std::move(inputs), std::move(arguments)),
                          edges.begin());
        return edges;
    }

    /// The same for a number that is known only at run time. These throw std::invalid_argument past a limit on size.
    std::vector<Edge> addWithOutputs(std::size_t count, std::string type, std::vector<Edge> inputs,
                                     OperatorArguments arguments);

    /// Adds an ExternalSource, which the caller feeds.
    Edge input(const std::string& name, const BatchDeclaration& declared = {}, OperatorArguments arguments = {});
    void output(Edge edge, BatchDeclaration declared = {});
};

}  // namespace keel
