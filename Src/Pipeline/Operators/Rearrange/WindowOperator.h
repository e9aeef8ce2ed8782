#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "Kernels/Rearrange/Rearrange.h"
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
    };

    /// Changes a plan that begins as a plain copy.
    virtual void adjust(Plan& plan, const Workspace& workspace) const = 0;

private:
    Plan planFor(const Workspace& workspace) const;
};

/// Runs the problem on the context's device.
void rearrange(const KernelContext& context, const kernels::RearrangeProblem& problem);

/// The bits of a fill value. Unlike data, it loses its fraction and wraps round in an integer type.
std::uint64_t fillBits(DType type, float value);

/// The batch's layout, which must have H and W. Without one it is taken from the rank: HW, HWC, `ofRankFour` or FDHWC.
std::string imageLayoutOf(const TensorListView& batch, std::string_view ofRankFour);
/// The place of a letter in a layout, or -1.
inline int axisOf(std::string_view layout, char letter) noexcept {
    return static_cast<int>(layout.find(letter));
}

OperatorType cropType();
OperatorType cropMirrorNormalizeType();
OperatorType flipType();
OperatorType transposeType();
OperatorType padType();
OperatorType castType();
OperatorType castLikeType();
OperatorType copyType();
OperatorType constantType();

}  // namespace keel::pipeline
