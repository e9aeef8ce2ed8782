#pragma once

#include <vector>

#include "Pipeline/BatchOperator.h"

namespace keel::pipeline {

/// An operator whose outputs are samples of its inputs, with the same bytes. A stage takes the views and does not run
/// it, unless an output must outlast the stage's work on the batch. Running it copies them.
class ViewOperator : public BatchOperator {
public:
    virtual std::vector<TensorListView> views(const Workspace& workspace) const = 0;
    /// False if the views' addresses may not suit their type, so that they must always be copied.
    virtual bool keepsAlignment() const noexcept { return true; }

    std::vector<OutputDescription> setup(const Workspace& workspace) const final;
    void run(const Workspace& workspace) final;
};

/// Copies a batch to another of its shape and type in one launch, wherever the samples lie.
void gather(const KernelContext& context, const TensorListView& to, const TensorListView& from);

}  // namespace keel::pipeline
