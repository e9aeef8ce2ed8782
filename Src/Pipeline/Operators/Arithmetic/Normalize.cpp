#include <stdexcept>

#include "Common/Format.h"
#include "Pipeline/Kernels/Normalize/Normalize.h"
#include "Pipeline/Operators/Axes.h"
#include "Pipeline/Operators/BuiltIn.h"

namespace keel::pipeline {
namespace {

using kernels::AxisSet;

AxisSet setOf(const std::vector<int>& axes) {
    AxisSet set;
    for (const int axis : axes) set.set(axis);
    return set;
}

/// A mean or a deviation that is given, and not measured.
class Statistic {
public:
    Statistic(const OperatorSetup& setup, std::string_view name) : name_(name), argument_(setup.perSample(name)) {
        if (argument_.isPerSample() && setup.flag("batch", false)) {
            OperatorSetup::refuse(name, "cannot differ from sample to sample when 'batch' is true");
        }
    }

    bool isTensor(const Workspace& workspace) const {
        return argument_.isPerSample() && argument_.shape(workspace, 0).rank() > 0;
    }

    /// The axes on which the argument has extent one for every sample.
    AxisSet singletonAxes(const Workspace& workspace) const {
        AxisSet axes = ~AxisSet{};
        for (std::size_t sample = 0; sample < workspace.batchSize; ++sample) {
            const TensorShape shape = argument_.shape(workspace, sample);
            for (int axis = 0; axis < shape.rank(); ++axis) axes[axis] = axes[axis] && shape[axis] == 1;
        }
        return axes;
    }

    void check(const Workspace& workspace, AxisSet reduced) const {
        if (!isTensor(workspace)) return;
        for (std::size_t sample = 0; sample < workspace.batchSize; ++sample) {
            const TensorShape found = argument_.shape(workspace, sample);
            const TensorShape wanted = kernels::shapeOfGroups(workspace.inputs[0].shape()[sample], reduced);
            if (found == wanted) continue;
            throw SampleError(sample, formatted("the argument '{}' needs the shape {}, found {}", name_,
                                                toString(wanted), toString(found)));
        }
    }

    /// As a NormalizeProblem takes them.
    std::vector<double> values(const Workspace& workspace, AxisSet reduced) const {
        if (!argument_.isPerSample()) return argument_.values(workspace, 0);
        std::vector<double> all;
        for (std::size_t sample = 0; sample < workspace.batchSize; ++sample) {
            const TensorShape& shape = workspace.inputs[0].shape()[sample];
            if (shape.elements() == 0) continue;
            std::vector<double> own = argument_.values(workspace, sample);
            own.resize(kernels::shapeOfGroups(shape, reduced).elements(), double{own.front()});
            all.insert(all.end(), own.begin(), own.end());
        }
        return all;
    }

private:
    std::string_view name_;
    SampleArgument argument_;
};

class Normalize final : public BatchOperator {
public:
    explicit Normalize(const OperatorSetup& setup)
        : axes_(setup.integers("axes")),
          mean_(setup, "mean"),
          deviation_(setup, "stddev"),
          formula_{setup.real("scale", 1), setup.real("shift", 0), setup.real("epsilon", 0),
                   static_cast<double>(setup.integer("ddof", 0))},
          type_(setup.type("dtype").value_or(DType::F32)),
          spansBatch_(setup.flag("batch", false)) {
        if (setup.has("axis_names")) axisNames_ = setup.text("axis_names");
        if (setup.has("axes") && axisNames_) OperatorSetup::refuse("axes", "cannot be given with 'axis_names'");
        if (setup.has("axes") && axes_.empty()) OperatorSetup::refuse("axes", "needs at least one axis");
        if (type_ == DType::Bool) OperatorSetup::refuse("dtype", "is bool; expected a type of number");
        if (!(formula_.epsilon >= 0)) {
            OperatorSetup::refuse("epsilon", formatted("is {}; expected zero or more", formula_.epsilon));
        }
    }

    std::vector<OutputDescription> setup(const Workspace& workspace) const override {
        const TensorListView& input = workspace.inputs[0];
        const AxisSet reduced = reducedAxes(workspace);
        mean_.check(workspace, reduced);
        deviation_.check(workspace, reduced);
        if (spansBatch_) checkGroupsAgree(input.shape(), reduced);
        return {{type_, input.shape(), input.layout()}};
    }

    void run(const Workspace& workspace) override {
        const AxisSet reduced = reducedAxes(workspace);
        launch(workspace.kernel, kernels::NormalizeProblem{workspace.inputs.data(), workspace.outputs.data(), reduced,
                                                           spansBatch_, formula_, mean_.values(workspace, reduced),
                                                           deviation_.values(workspace, reduced)});
    }

private:
    AxisSet reducedAxes(const Workspace& workspace) const {
        if (!axes_.empty()) return setOf(numberedAxes(axes_, workspace.inputs[0].shape().rank()));
        if (axisNames_) return setOf(namedAxes(*axisNames_, workspace.inputs[0].layout()));
        if (mean_.isTensor(workspace)) return mean_.singletonAxes(workspace);
        return deviation_.isTensor(workspace) ? deviation_.singletonAxes(workspace) : ~AxisSet{};
    }

    static void checkGroupsAgree(const TensorListShape& shape, AxisSet reduced) {
        for (std::size_t sample = 1; sample < shape.size(); ++sample) {
            if (kernels::shapeOfGroups(shape[sample], reduced) == kernels::shapeOfGroups(shape[0], reduced)) continue;
            throw SampleError(sample, formatted("with 'batch', axes that are not reduced must agree; found {} after {}",
                                                toString(shape[sample]), toString(shape[0])));
        }
    }

    std::vector<std::int64_t> axes_;
    std::optional<std::string> axisNames_;
    Statistic mean_;
    Statistic deviation_;
    kernels::NormalizeFormula formula_;
    DType type_;
    bool spansBatch_;
};

}  // namespace

std::vector<OperatorType> normalizeOperators() {
    return {{.name = "Normalize",
             .make = makeOperator<Normalize>,
             .parameters = {{"axes", Parameter::Integers},
                            {"axis_names", Parameter::Text},
                            {"mean", Parameter::Real, Parameter::PerSample},
                            {"stddev", Parameter::Real, Parameter::PerSample},
                            {"ddof", Parameter::Integer},
                            {"epsilon", Parameter::Real},
                            {"scale", Parameter::Real},
                            {"shift", Parameter::Real},
                            {"dtype", Parameter::Integer},
                            {"batch", Parameter::Flag}}}};
}

}  // namespace keel::pipeline
