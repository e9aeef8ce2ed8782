#include <array>
#include <utility>

#include "Pipeline/Operators/Axes.h"
#include "Pipeline/Operators/Rearrange/WindowOperator.h"

namespace keel::pipeline {
namespace {

class Flip final : public WindowOperator {
public:
    explicit Flip(const OperatorSetup& setup)
        : flips_{{{'W', setup.perSample("horizontal", {1})},
                  {'H', setup.perSample("vertical", {0})},
                  {'D', setup.perSample("depthwise", {0})}}} {}

private:
    void adjust(Plan& plan, const Workspace& workspace) const override {
        plan.layout = imageLayoutOf(workspace.inputs[0], "FHWC");
        for (const auto& [letter, flip] : flips_) {
            const int axis = axisOf(plan.layout, letter);
            if (axis < 0) continue;
            for (std::size_t sample = 0; sample < plan.windows.size(); ++sample) {
                if (flip.scalar(workspace, sample) != 0) plan.windows[sample].reverse(axis);
            }
        }
    }

    std::array<std::pair<char, SampleArgument>, 3> flips_;
};

}  // namespace

OperatorType flipType() {
    return {"Flip",
            makeOperator<Flip>,
            {{"horizontal", Parameter::Integer, Parameter::PerSample},
             {"vertical", Parameter::Integer, Parameter::PerSample},
             {"depthwise", Parameter::Integer, Parameter::PerSample}}};
}

}  // namespace keel::pipeline
