#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "Common/Format.h"
#include "Pipeline/Operators/Axes.h"
#include "Pipeline/Operators/ForEachSample.h"
#include "Pipeline/Operators/Rearrange/Overhang.h"
#include "Pipeline/Operators/Rearrange/SliceArguments.h"
#include "Pipeline/Operators/Rearrange/WindowOperator.h"

namespace keel::pipeline {
namespace {

class Slice final : public WindowOperator {
public:
    explicit Slice(const OperatorSetup& setup) : bounds_(setup), overhang_(setup), type_(setup.type("dtype")) {}

private:
    void adjust(Plan& plan, const Workspace& workspace) const override {
        plan.rule = clampingRule(plan.rule.from, type_.value_or(plan.rule.from));
        // Axes have names even without a layout, if their number suits an image.
        const int rank = workspace.inputs[0].shape().rank();
        const bool isImplied = plan.layout.empty() && rank >= 2 && rank <= 5;
        const std::string layout = isImplied ? imageLayoutOf(workspace.inputs[0], "DHWC") : plan.layout;
        for (std::size_t sample = 0; sample < plan.windows.size(); ++sample) {
            blameSample(sample, [&] { select(plan.windows[sample], layout, workspace, sample); });
        }
        plan.fillWith(overhang_.fillValues(), "fill_values", axisOf(layout, 'C') >= 0 ? axisOf(layout, 'C') : rank - 1);
    }

    void select(kernels::Window& window, std::string_view layout, const Workspace& workspace,
                std::size_t sample) const {
        const TensorShape& shape = workspace.inputs[0].shape()[sample];
        const std::vector<Interval> intervals = bounds_.intervalsOf(shape, layout, workspace, sample);
        for (int axis = 0; axis < shape.rank(); ++axis) {
            if (overhang_.select(window, axis, intervals[axis])) continue;
            throw std::invalid_argument(
                formatted("a slice from {} to {} on axis {} does not fit the shape {}; see 'out_of_bounds_policy'",
                          intervals[axis].start, intervals[axis].end(), axis, toString(shape)));
        }
    }

    SliceArguments bounds_;
    Overhang overhang_;
    std::optional<DType> type_;
};

}  // namespace

OperatorType sliceType() {
    OperatorType type{.name = "Slice",
                      .make = makeOperator<Slice>,
                      .parameters = Overhang::parametersWith(SliceArguments::parameters()),
                      .inputs = {1, 3},
                      .inputPlaces = {InputPlace::WithOperator, InputPlace::Host, InputPlace::Host}};
    type.parameters.push_back({"dtype", Parameter::Integer});
    return type;
}

}  // namespace keel::pipeline
