#pragma once

#include <string>
#include <string_view>

#include "Pipeline/PipelineGraph.h"

// Holds operators to what their types allow. Every refusal is a std::invalid_argument.
namespace keel::pipeline {

inline constexpr std::string_view externalSource = "ExternalSource";

Backend parseBackend(std::string_view text);

/// "operator 'NAME' (TYPE)".
std::string describe(const OperatorSpec& spec);

/// The graph's own types come first. Null if there is none of that name.
const OperatorType* findType(const PipelineGraph& graph, std::string_view name);

/// The operator with each argument in its parameter's kind: 18 for a real is 18.0, and for a list is a list of one.
OperatorSpec conform(OperatorSpec spec, const OperatorType& type);

/// Refuses a batch that is not as it was declared. `what` starts the message.
void checkDeclared(const BatchDeclaration& declared, const TensorListView& batch, const std::string& what);

}  // namespace keel::pipeline
