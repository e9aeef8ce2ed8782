#include <algorithm>
#include <array>
#include <numeric>

#include "Common/Format.h"
#include "Pipeline/Operators/Axes.h"
#include "Pipeline/Operators/ForEachSample.h"
#include "Pipeline/Operators/Rearrange/WindowOperator.h"

namespace keel::pipeline {
namespace {

/// One value for each axis, from that many, one or none.
std::vector<std::int64_t> forEachAxis(const std::vector<double>& given, std::string_view name, std::size_t axes,
                                      std::int64_t fallback) {
    std::vector<std::int64_t> values = wholeNumbers(name, given);
    if (values.size() > 1 && values.size() != axes) {
        OperatorSetup::refuse(name,
                              formatted("needs one value or one for each of {} axes, found {}", axes, values.size()));
    }
    values.resize(axes, values.empty() ? fallback : std::int64_t{values.front()});
    return values;
}

void checkMultiples(const std::vector<std::int64_t>& multiples) {
    for (const std::int64_t multiple : multiples) {
        if (multiple <= 0) OperatorSetup::refuse("align", formatted("needs positive values, found {}", multiple));
    }
}

class Pad final : public WindowOperator {
public:
    explicit Pad(const OperatorSetup& setup)
        : axes_(setup.perSample("axes")),
          axisNames_(setup.text("axis_names")),
          fill_(setup.perSample("fill_value", {0})),
          align_(setup.perSample("align")),
          shape_(setup.perSample("shape")) {
        if (axes_.isGiven() && setup.has("axis_names"))
            OperatorSetup::refuse("axis_names", "cannot be given with 'axes'");
        if (!align_.isPerSample()) checkMultiples(setup.integers("align"));
    }

private:
    struct Target {
        int axis;
        std::int64_t extent;  ///< The batch's largest unless it is positive.
        std::int64_t multiple;
    };

    void adjust(Plan& plan, const Workspace& workspace) const override {
        std::array<std::int64_t, TensorShape::maxRank> largest{};
        for (const TensorShape& shape : workspace.inputs[0].shape()) {
            for (int axis = 0; axis < shape.rank(); ++axis) largest[axis] = std::max(largest[axis], shape[axis]);
        }
        const bool targetsVary = axes_.isPerSample() || align_.isPerSample() || shape_.isPerSample();
        std::vector<Target> targets;
        plan.channels.clear();
        for (std::size_t sample = 0; sample < plan.windows.size(); ++sample) {
            if (sample == 0 || targetsVary) targets = blameSample(sample, [&] { return targetsOf(workspace, sample); });
            if (sample == 0 || fill_.isPerSample()) {
                plan.channels.push_back(
                    {.fill = fillBits(plan.rule.to, static_cast<float>(fill_.scalar(workspace, sample)))});
            }
            kernels::Window& window = plan.windows[sample];
            window.firstChannel = std::ssize(plan.channels) - 1;
            for (const auto& [axis, extent, multiple] : targets) {
                window.select(
                    axis, 0,
                    roundUp(std::max(window.axes[axis].extent, extent > 0 ? extent : largest[axis]), multiple));
            }
        }
    }

    std::vector<Target> targetsOf(const Workspace& workspace, std::size_t sample) const {
        const std::vector<int> axes = axesOf(workspace, sample);
        const auto extents = forEachAxis(shape_.values(workspace, sample), "shape", axes.size(), -1);
        const auto multiples = forEachAxis(align_.values(workspace, sample), "align", axes.size(), 1);
        checkMultiples(multiples);
        std::vector<Target> targets(axes.size());
        for (std::size_t i = 0; i < axes.size(); ++i) targets[i] = {axes[i], extents[i], multiples[i]};
        return targets;
    }

    std::vector<int> axesOf(const Workspace& workspace, std::size_t sample) const {
        const int rank = workspace.inputs[0].shape().rank();
        std::vector<int> axes = axes_.isGiven()
                                    ? numberedAxes(wholeNumbers("axes", axes_.values(workspace, sample)), rank)
                                    : namedAxes(axisNames_, workspace.inputs[0].layout());
        if (axes.empty()) {
            axes.resize(rank);
            std::iota(axes.begin(), axes.end(), 0);
        }
        return axes;
    }

    SampleArgument axes_;
    std::string axisNames_;
    SampleArgument fill_;
    SampleArgument align_;
    SampleArgument shape_;
};

}  // namespace

OperatorType padType() {
    return {"Pad",
            makeOperator<Pad>,
            {{"axes", Parameter::Integers, Parameter::PerSample},
             {"axis_names", Parameter::Text},
             {"fill_value", Parameter::Real, Parameter::PerSample},
             {"align", Parameter::Integers, Parameter::PerSample},
             {"shape", Parameter::Integers, Parameter::PerSample}}};
}

}  // namespace keel::pipeline
