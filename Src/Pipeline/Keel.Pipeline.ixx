/// Operators on ragged batches, and the pipelines that run them.
module;

#include <filesystem>
#include <span>
#include <vector>

#include "Pipeline/PipelineGraph.h"

export module Keel.Pipeline;

export import Keel.Compute;

export import :NetworkStage;
export import :Pipeline;
export import :Serialization;

export namespace keel {

using keel::Argument;
using keel::Backend;
using keel::BatchDeclaration;
using keel::BatchOperator;
using keel::Edge;
using keel::InputPlace;
using keel::LastingAllocator;
using keel::makeOperator;
using keel::OperatorArguments;
using keel::OperatorSetup;
using keel::OperatorSpec;
using keel::OperatorType;
using keel::OutputDescription;
using keel::Parameter;
using keel::PipelineGraph;
using keel::PipelineOutput;
using keel::ReaderInfo;
using keel::SampleArgument;
using keel::SampleError;
using keel::toString;
using keel::Workspace;

namespace detail {
using detail::codeOfType;
using detail::typeOfCode;
}  // namespace detail

/// Sets the operator up for one batch, sizes `outputs` to suit and enqueues its work, with a dynamic scratchpad.
/// Pass the same outputs again, and it allocates and waits only for a batch that is larger than any before.
void runBatch(IExecutionContext& context, BatchOperator& batchOperator, std::span<const TensorListView> inputs,
              std::vector<TensorList>& outputs);

/// The operator types of a shared library that has a KEEL_PLUGIN, for a graph's `types`. The library stays loaded.
/// Throws std::runtime_error, naming the file, if it cannot be loaded or was built for another version of plugins.
std::vector<OperatorType> loadPlugin(const std::filesystem::path& library);

}  // namespace keel
