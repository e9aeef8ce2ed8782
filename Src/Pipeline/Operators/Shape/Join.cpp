#include "Pipeline/Kernels/Rearrange/Join.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Pipeline/Kernels/Batch/Jobs.h"
#include "Pipeline/Limits.h"
#include "Pipeline/Operators/Axes.h"
#include "Pipeline/Operators/ForEachSample.h"
#include "Pipeline/Operators/Shape/Shape.h"

namespace keel::pipeline {
namespace {

/// Stack, which adds an axis, and Cat, which lengthens one.
class Join final : public BatchOperator {
public:
    explicit Join(const OperatorSetup& setup)
        : addsAxis_(setup.spec().type == "Stack"), axis_(setup.integer("axis", 0)), letter_(setup.text("axis_name")) {
        if (setup.has("axis_name") && letter_.size() != 1) OperatorSetup::refuse("axis_name", "needs one letter");
        if (!addsAxis_ && setup.has("axis") && setup.has("axis_name")) {
            OperatorSetup::refuse("axis", "cannot be given with 'axis_name'");
        }
    }

    std::vector<OutputDescription> setup(const Workspace& workspace) const override {
        const TensorListView& first = workspace.inputs[0];
        for (const TensorListView& input : workspace.inputs) {
            if (input.type() == first.type()) continue;
            throw std::invalid_argument(
                formatted("the inputs need one type, found {} and {}", toString(first.type()), toString(input.type())));
        }
        const int axis = axisFor(workspace);
        std::vector<TensorShape> shapes(workspace.batchSize);
        for (std::size_t i = 0; i < shapes.size(); ++i) {
            shapes[i] = blameSample(i, [&] { return joinedShape(workspace, i, axis); });
        }
        std::string layout = !letter_.empty() ? commonLayout(workspace) : addsAxis_ ? "" : first.layout();
        if (addsAxis_ && !letter_.empty()) layout.insert(axis, letter_);
        return {{first.type(), std::move(shapes), std::move(layout)}};
    }

    void run(const Workspace& workspace) override {
        const int axis = axisFor(workspace);
        std::vector<kernels::JoinedPart> parts;
        for (std::size_t i = 0; i < workspace.batchSize; ++i) {
            const TensorView output = workspace.outputs[0][i];
            if (output.bytes() == 0) continue;
            const std::int64_t rows = TensorShape{output.shape.extents().first(axis)}.elements();
            const auto rowBytesOf = [rows](const TensorView& tensor) {
                return static_cast<std::int64_t>(tensor.bytes()) / rows;
            };
            auto* column = output.as<std::byte>();
            for (const TensorListView& input : workspace.inputs) {
                parts.emplace_back(input[i].as<std::byte>(), column, rows, rowBytesOf(input[i]), rowBytesOf(output));
                column += rowBytesOf(input[i]);
            }
        }
        kernels::launchJobs(workspace.kernel, parts);
    }

private:
    /// That of the inputs that have one, which 'axis_name' needs.
    static std::string commonLayout(const Workspace& workspace) {
        std::string common;
        for (const TensorListView& input : workspace.inputs) {
            if (common.empty()) common = input.layout();
            if (input.layout().empty() || input.layout() == common) continue;
            OperatorSetup::refuse("axis_name", formatted("needs one layout, found {} and {}", common, input.layout()));
        }
        if (std::ssize(common) == workspace.inputs[0].shape().rank()) return common;
        OperatorSetup::refuse("axis_name", "needs inputs that have a layout");
    }

    /// In the output.
    int axisFor(const Workspace& workspace) const {
        const int rank = workspace.inputs[0].shape().rank() + (addsAxis_ ? 1 : 0);
        if (addsAxis_ || letter_.empty()) {
            if (axis_ >= -rank && axis_ < rank) return static_cast<int>(axis_ < 0 ? axis_ + rank : axis_);
            OperatorSetup::refuse("axis", formatted("is {}, and the output's rank is {}", axis_, rank));
        }
        const std::string layout = commonLayout(workspace);
        if (const int axis = axisOf(layout, letter_.front()); axis >= 0) return axis;
        OperatorSetup::refuse("axis_name", formatted("is {}, and the inputs' layout is '{}'", letter_, layout));
    }

    TensorShape joinedShape(const Workspace& workspace, std::size_t sample, int axis) const {
        const TensorShape& first = workspace.inputs[0].shape()[sample];
        std::int64_t length = 0;
        for (const TensorListView& input : workspace.inputs) {
            const TensorShape& shape = input.shape()[sample];
            bool fits = shape.rank() == first.rank();
            for (int i = 0; fits && i < shape.rank(); ++i) fits = shape[i] == first[i] || (i == axis && !addsAxis_);
            if (!fits) {
                throw std::invalid_argument(formatted("the shapes {} and {} cannot be joined on axis {}",
                                                      toString(first), toString(shape), axis));
            }
            length = std::min(length + (addsAxis_ ? 1 : shape[axis]), TensorShape::maxElements + 1);
        }
        std::vector<std::int64_t> extents(first.extents().begin(), first.extents().end());
        if (addsAxis_) extents.insert(extents.begin() + axis, 0);
        extents[axis] = length;
        return TensorShape{extents};
    }

    bool addsAxis_;
    std::int64_t axis_;
    std::string letter_;
};

OperatorType joinType(const char* name) {
    return {.name = name,
            .make = makeOperator<Join>,
            .parameters = {{"axis", Parameter::Integer}, {"axis_name", Parameter::Text}},
            .inputs = {1, limits::operatorInputs.most}};
}

}  // namespace

OperatorType stackType() {
    return joinType("Stack");
}

OperatorType catType() {
    return joinType("Cat");
}

}  // namespace keel::pipeline
