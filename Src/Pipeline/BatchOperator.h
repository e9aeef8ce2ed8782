#pragma once

#include <span>
#include <string>
#include <vector>

#include "Compute/KernelContext.h"
#include "Compute/TensorListView.h"

namespace keel {

/// One batch's data, and the means to work on it. The context's device is current.
struct Workspace {
    std::span<const TensorListView> inputs;
    std::span<const TensorListView> outputs;  ///< Empty during set-up, and full of garbage when a run begins.
    KernelContext kernel;

    CUstream_st* stream() const noexcept { return kernel.gpu.stream; }
    Scratchpad& scratchpad() const noexcept { return *kernel.scratchpad; }
};

struct OutputDescription {
    DType type = DType::F32;
    TensorListShape shape;
    std::string layout;
};

/// An operation on ragged batches, whose shapes are known only at run time.
class BatchOperator {
public:
    virtual ~BatchOperator() = default;

    /// Checks the inputs' types and shapes, and describes the outputs.
    virtual std::vector<OutputDescription> setup(const Workspace& workspace) const = 0;
    /// Enqueues the work. Temporaries come from the scratchpad.
    virtual void run(const Workspace& workspace) = 0;
};

}  // namespace keel
