#include "Pipeline/Kernels/Reduce/Reduce.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "Pipeline/Operators/Arithmetic/Promotion.h"
#include "Pipeline/Operators/Axes.h"
#include "Pipeline/Operators/BuiltIn.h"

namespace keel::pipeline {
namespace {

using kernels::BatchReduction;

class Reduce final : public BatchOperator {
public:
    Reduce(const OperatorSetup& setup, BatchReduction reduction)
        : reduction_(reduction), keepsAxes_(setup.flag("keep_dims", false)), type_(setup.type("dtype")) {
        if (setup.has("axes")) axes_ = setup.integers("axes");
        if (setup.has("axis_names")) letters_ = setup.text("axis_names");
        if (axes_ && letters_) OperatorSetup::refuse("axes", "cannot be given with 'axis_names'");
    }

    std::vector<OutputDescription> setup(const Workspace& workspace) const override {
        const TensorListView& input = workspace.inputs[0];
        const kernels::AxisSet reduced = reducedOf(input);
        std::vector<TensorShape> shapes;
        shapes.reserve(input.size());
        for (const TensorShape& shape : input.shape()) {
            std::vector<std::int64_t> extents;
            for (int axis = 0; axis < shape.rank(); ++axis) {
                if (keepsAxes_ || !reduced[axis]) extents.push_back(reduced[axis] ? 1 : shape[axis]);
            }
            shapes.emplace_back(extents);
        }
        std::string layout;
        for (std::size_t axis = 0; axis < input.layout().size(); ++axis) {
            if (keepsAxes_ || !reduced[axis]) layout += input.layout()[axis];
        }
        return {{type_.value_or(usualTypeFor(input.type())), std::move(shapes), std::move(layout)}};
    }

    void run(const Workspace& workspace) override {
        launch(workspace.kernel, kernels::BatchReduceProblem{reduction_, workspace.inputs.data(),
                                                             workspace.outputs.data(), reducedOf(workspace.inputs[0])});
    }

private:
    kernels::AxisSet reducedOf(const TensorListView& input) const {
        kernels::AxisSet reduced;
        if (!axes_ && !letters_) return reduced.set();
        for (const int axis :
             axes_ ? numberedAxes(*axes_, input.shape().rank()) : namedAxes(*letters_, input.layout())) {
            reduced.set(axis);
        }
        return reduced;
    }

    DType usualTypeFor(DType input) const {
        if (reduction_ >= BatchReduction::Mean) return input == DType::F64 ? input : DType::F32;
        if (reduction_ != BatchReduction::Sum || isFloating(input) || input == DType::F64) return input;
        return isSignedInteger(input) ? DType::I64 : DType::U64;
    }

    BatchReduction reduction_;
    bool keepsAxes_;
    std::optional<DType> type_;
    std::optional<std::vector<std::int64_t>> axes_;
    std::optional<std::string> letters_;
};

OperatorType reduceType(const char* name, BatchReduction reduction) {
    OperatorType type{name,
                      [reduction](const OperatorSetup& setup) { return std::make_unique<Reduce>(setup, reduction); },
                      {{"axes", Parameter::Integers}, {"axis_names", Parameter::Text}, {"keep_dims", Parameter::Flag}}};
    if (reduction >= BatchReduction::Sum) type.parameters.push_back({"dtype", Parameter::Integer});
    return type;
}

}  // namespace

std::vector<OperatorType> reduceOperators() {
    return {reduceType("reductions__Min", BatchReduction::Min),
            reduceType("reductions__Max", BatchReduction::Max),
            reduceType("reductions__Sum", BatchReduction::Sum),
            reduceType("reductions__Mean", BatchReduction::Mean),
            reduceType("reductions__MeanSquare", BatchReduction::MeanSquare),
            reduceType("reductions__RMS", BatchReduction::RootMeanSquare)};
}

}  // namespace keel::pipeline
