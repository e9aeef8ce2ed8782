#pragma once

#include <cstddef>

#include "Pipeline/BatchOperator.h"
#include "Pipeline/Kernels/Batch/RandomSequence.h"

namespace keel::pipeline {

class Draws : public kernels::RandomSequence {
public:
    using RandomSequence::RandomSequence;

    /// A sample's own sequence, which does not depend on how samples fall into batches or branches.
    Draws(const Workspace& workspace, std::size_t sample)
        : RandomSequence(workspace.seed, workspace.numberOf(sample)) {}
};

}  // namespace keel::pipeline
