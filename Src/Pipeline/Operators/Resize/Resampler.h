#pragma once

#include <optional>
#include <span>
#include <vector>

#include "Devices/Cuda/CudaQueue.h"
#include "Pipeline/Kernels/Resize/Resample.h"
#include "Pipeline/OperatorType.h"
#include "Pipeline/Operators/Resize/AxisMapping.h"

namespace keel::pipeline {

/// An operator that resamples a region of each image or volume. The axes before those are frames, which are resampled
/// alike, and the axes after them are channels.
class Resampler : public BatchOperator {
public:
    /// An operator's own parameters, with those of the filters and the output's type.
    static std::vector<Parameter> parametersWith(std::vector<Parameter> own);

    std::vector<OutputDescription> setup(const Workspace& workspace) const override;
    void run(const Workspace& workspace) override;

protected:
    using Extents = std::span<const std::int64_t>;

    /// Where a layout has its D, H and W.
    struct SpatialAxes {
        int first = 0;
        int count = 0;

        explicit SpatialAxes(const TensorListView& batch);

        Extents of(const TensorShape& shape) const { return shape.extents().subspan(first, count); }
    };

    explicit Resampler(const OperatorSetup& setup, bool antialiasesByDefault = true);

private:
    /// Asked during both set-up and run, and must give the same.
    virtual PerAxis<AxisMapping> mappingsOf(const Workspace& workspace, std::size_t sample, Extents source) const = 0;

    FilterChoice filtersOf(const Workspace& workspace, std::size_t sample) const;

    struct FilterArgument {
        const char* name;
        SampleArgument codes;

        FilterArgument(const OperatorSetup& setup, const char* specific);

        kernels::Filter of(const Workspace& workspace, std::size_t sample) const;
    };

    FilterArgument shrinking_;
    FilterArgument growing_;
    bool antialias_;
    std::optional<DType> type_;
};

/// Runs the problem on the workspace's device.
template <class Axis>
void resample(const Workspace& workspace, const kernels::ResampleProblem<Axis>& problem) {
    const KernelContext& context = workspace.kernel;
#if KEEL_HAS_CUDA
    if (context.onGpu()) {
        return launch(CudaQueue{context.gpu.stream, context.gpu.multiprocessors}, workspace.scratchpad(), problem);
    }
#endif
    launch(*context.cpu.threads, workspace.scratchpad(), problem);
}

OperatorType randomResizedCropType();
OperatorType pillowResizeType();

}  // namespace keel::pipeline
