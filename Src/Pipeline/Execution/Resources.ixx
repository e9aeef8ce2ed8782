/// The contexts and memory of a pipeline.
module;

#include <array>
#include <deque>
#include <memory>
#include <optional>

#include "Pipeline/Execution/Program.h"

module Keel.Pipeline:Resources;

import Keel.Compute;
import :Pipeline;
import :Stage;
import :Storage;

namespace keel::pipeline {

/// Only what the program needs is made, so that one for the CPU alone never calls CUDA.
struct Resources {
    Resources(const Program& program, const PipelineOptions& options);

    StageContexts contextsOf(StageKind stage) const;

    detail::MemoryCaps caps;
    std::array<std::unique_ptr<IExecutionContext>, 2> cpus;  ///< For each stage, since both may run at once.
    std::unique_ptr<IExecutionContext> gpu;
    CUstream_st* stream = nullptr;
    std::deque<Storage> storages;  ///< For each value.
};

}  // namespace keel::pipeline
