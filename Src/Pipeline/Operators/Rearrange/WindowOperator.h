#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "Pipeline/Kernels/Rearrange/Rearrange.h"
#include "Pipeline/OperatorType.h"

namespace keel::pipeline {

/// An operator whose output is a window on each sample of its first input.
class WindowOperator : public BatchOperator {
public:
    std::vector<OutputDescription> setup(const Workspace& workspace) const final;
    void run(const Workspace& workspace) final;

protected:
    struct Plan : kernels::RearrangeProblem {
        std::string layout;

        /// Pads the finished windows with an argument's values: one for all, or one for each place on an axis.
        void fillWith(std::span<const float> values, std::string_view name, int channelAxis);
    };

    /// Changes a plan that begins as a plain copy.
    virtual void adjust(Plan& plan, const Workspace& workspace) const = 0;

private:
    Plan planFor(const Workspace& workspace) const;
};

/// Runs the problem on the context's device.
void rearrange(const KernelContext& context, const kernels::RearrangeProblem& problem);

/// How DALI's Crop and Slice convert.
kernels::ElementRule clampingRule(DType from, DType to);

/// The bits of a fill value. Unlike data, it loses its fraction and wraps round in an integer type.
std::uint64_t fillBits(DType type, float value);

OperatorType cropType();
OperatorType cropMirrorNormalizeType();
OperatorType sliceType();
OperatorType pasteType();
OperatorType flipType();
OperatorType transposeType();
OperatorType padType();
OperatorType castType();
OperatorType castLikeType();
OperatorType copyType();
OperatorType constantType();

}  // namespace keel::pipeline
