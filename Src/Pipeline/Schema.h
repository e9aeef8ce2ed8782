#pragma once

#include <string>
#include <string_view>

#include "Pipeline/PipelineGraph.h"

// Holds operators to what their types allow. Every refusal is a std::invalid_argument.
namespace keel::pipeline {

inline constexpr std::string_view externalSource = "ExternalSource";

/// An integer argument: the index of an earlier operator, whose random draws this one repeats. DALI turns one call on
/// several inputs, such as an image and its mask, into several operators with one logical id, and they draw alike.
inline constexpr std::string_view drawsOfArgument = "_draws_of";

Backend parseBackend(std::string_view text);

/// "operator 'NAME' (TYPE)".
std::string describe(const OperatorSpec& spec);

/// The graph's own types come first. Null if there is none of that name.
const OperatorType* findType(const PipelineGraph& graph, std::string_view name);

/// The operator with each argument in its parameter's kind: 18 for a real is 18.0, and for a list is a list of one.
OperatorSpec conform(OperatorSpec spec, const OperatorType& type);

/// Refuses a batch that is not as it was declared. Its `role` is "input" or "output".
void checkDeclared(const BatchDeclaration& declared, const TensorListView& batch, std::string_view role,
                   std::string_view name);

}  // namespace keel::pipeline
