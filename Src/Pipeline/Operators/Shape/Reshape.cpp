// The operators that give the same bytes another shape, layout or type.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Pipeline/Kernels/Batch/Elements.h"
#include "Pipeline/Operators/Axes.h"
#include "Pipeline/Operators/ForEachSample.h"
#include "Pipeline/Operators/Shape/Shape.h"
#include "Pipeline/Operators/ViewOperator.h"

namespace keel::pipeline {
namespace {

using Extents = std::vector<std::int64_t>;

Extents extentsOf(const TensorShape& shape) {
    return {shape.extents().begin(), shape.extents().end()};
}

/// Gives each sample the extents that extentsFor(sample) returns, which must hold as many bytes.
template <class ExtentsFor>
TensorListView reshaped(const TensorListView& input, DType type, const ExtentsFor& extentsFor) {
    std::vector<void*> addresses(input.size());
    std::vector<TensorShape> shapes(input.size());
    for (std::size_t i = 0; i < input.size(); ++i) {
        const TensorView output{input[i].data, type, blameSample(i, [&] { return TensorShape{extentsFor(i)}; })};
        if (output.bytes() != input[i].bytes()) {
            throw SampleError(i, formatted("{} {} cannot become {} {}", toString(input.type()),
                                           toString(input[i].shape), toString(type), toString(output.shape)));
        }
        addresses[i] = output.data;
        shapes[i] = output.shape;
    }
    return {std::move(addresses), type, std::move(shapes)};
}

TensorListView withLayout(const TensorListView& batch, std::string layout) {
    std::vector<void*> addresses(batch.size());
    for (std::size_t i = 0; i < batch.size(); ++i) addresses[i] = batch[i].data;
    return {std::move(addresses), batch.type(), batch.shape(), std::move(layout)};
}

class Reshape final : public ViewOperator {
public:
    explicit Reshape(const OperatorSetup& setup)
        : shape_(setup.perSample("shape")), factors_(setup.perSample("rel_shape")), type_(setup.type("dtype")) {
        if (setup.has("src_dims")) sources_ = setup.integers("src_dims");
        if (setup.has("layout")) layout_ = setup.text("layout");
        const std::size_t ways =
            setup.spec().inputs.size() - 1 + (shape_.isGiven() ? 1 : 0) + (factors_.isGiven() ? 1 : 0);
        if (ways > 1) OperatorSetup::refuse("shape", "excludes 'rel_shape', and both exclude a second input");
        if (ways == 0 && !sources_ && !layout_ && !type_) throw std::invalid_argument("its arguments change nothing");
    }

    bool keepsAlignment() const noexcept override { return !type_ || sizeOf(*type_) == 1; }

    std::vector<TensorListView> views(const Workspace& workspace) const override {
        const TensorListView& input = workspace.inputs[0];
        const DType type = type_.value_or(input.type());
        if (type == DType::Bool && input.type() != type) OperatorSetup::refuse("dtype", "cannot be bool: use a Cast");
        const TensorListView output =
            reshaped(input, type, [&](std::size_t i) { return extentsFor(workspace, i, type); });
        const bool keepsRank = output.shape().rank() == input.shape().rank();
        return {withLayout(output, layout_.value_or(keepsRank ? input.layout() : ""))};
    }

private:
    Extents extentsFor(const Workspace& workspace, std::size_t sample, DType type) const {
        const TensorView input = workspace.inputs[0][sample];
        Extents extents;
        if (workspace.inputs.size() > 1) {
            const TensorView given = workspace.inputs[1][sample];
            std::vector<double> values(given.shape.elements());
            for (std::int64_t i = 0; i < std::ssize(values); ++i)
                values[i] = kernels::loadAs<double>(given.type, given.data, i);
            extents = wholeNumbers("shape", values);
        } else if (shape_.isGiven()) {
            extents = wholeNumbers("shape", shape_.values(workspace, sample));
        } else if (factors_.isGiven()) {
            extents = scaled(input.shape, factors_.values(workspace, sample));
        } else {
            extents = sources_ ? scaled(input.shape, std::vector(sources_->size(), 1.0)) : extentsOf(input.shape);
            if (!extents.empty()) extents.back() = extents.back() * sizeOf(input.type) / sizeOf(type);
        }
        inferNegative(extents, static_cast<std::int64_t>(input.bytes() / sizeOf(type)));
        return extents;
    }

    Extents scaled(const TensorShape& shape, std::vector<double> factors) const {
        if (sources_ && sources_->size() != factors.size()) {
            OperatorSetup::refuse("rel_shape",
                                  formatted("has {} values, and 'src_dims' {}", factors.size(), sources_->size()));
        }
        for (std::int64_t axis = 0; axis < std::ssize(factors); ++axis) {
            const std::int64_t source = sources_ ? (*sources_)[axis] : axis;
            if (source < -1 || (source >= shape.rank() && (sources_ || factors[axis] >= 0))) {
                OperatorSetup::refuse(sources_ ? "src_dims" : "rel_shape",
                                      formatted("needs axis {}, and the input's rank is {}", source, shape.rank()));
            }
            if (factors[axis] < 0) {
                factors[axis] = -1;
            } else if (source < 0 && factors_.isPerSample()) {
                factors[axis] = 1;  // DALI scales a new axis only by a factor that all samples share.
            } else {
                factors[axis] =
                    std::round(factors[axis] * static_cast<double>(source < 0 ? 1 : shape[static_cast<int>(source)]));
            }
        }
        return wholeNumbers("rel_shape", factors);
    }

    /// One extent may be negative, and is then whatever the others leave.
    static void inferNegative(Extents& extents, std::int64_t elements) {
        const auto isNegative = [](std::int64_t extent) { return extent < 0; };
        const auto open = std::ranges::find_if(extents, isNegative);
        if (open == extents.end()) return;
        *open = 1;
        if (std::ranges::any_of(extents, isNegative)) throw std::invalid_argument("only one extent may be negative");
        const std::int64_t others = TensorShape{extents}.elements();
        if (others == 0) throw std::invalid_argument("a negative extent cannot be inferred beside one of zero");
        *open = elements / others;
    }

    SampleArgument shape_;
    SampleArgument factors_;
    std::optional<Extents> sources_;
    std::optional<std::string> layout_;
    std::optional<DType> type_;
};

Extents axesFromStart(const OperatorSetup& setup) {
    Extents axes = setup.integers("axes");
    for (const std::int64_t axis : axes) {
        if (axis < 0) OperatorSetup::refuse("axes", formatted("has {}; expected zero or more", axis));
    }
    return axes;
}

class ExpandDims final : public ViewOperator {
public:
    explicit ExpandDims(const OperatorSetup& setup)
        : axes_(axesFromStart(setup)), letters_(setup.text("new_axis_names")) {
        if (!setup.has("axes")) OperatorSetup::refuse("axes", "is required");
        if (letters_.empty() || letters_.size() == axes_.size()) return;
        OperatorSetup::refuse("new_axis_names", formatted("needs a letter for each of the {} axes", axes_.size()));
    }

    std::vector<TensorListView> views(const Workspace& workspace) const override {
        const TensorListView& input = workspace.inputs[0];
        const int rank = input.shape().rank();
        if (!letters_.empty() && std::ssize(input.layout()) != rank) {
            OperatorSetup::refuse("new_axis_names", "needs an input that has a layout");
        }
        std::vector<int> added = numberedAxes(axes_, rank + static_cast<int>(axes_.size()));
        std::ranges::sort(added);
        std::string layout = letters_.size() == axes_.size() ? input.layout() : "";
        for (std::size_t i = 0; i < letters_.size(); ++i) {
            layout.insert(added[i], 1, letters_[std::ranges::find(axes_, added[i]) - axes_.begin()]);
        }
        const auto expanded = [&](std::size_t sample) {
            Extents extents = extentsOf(input.shape()[sample]);
            for (const int axis : added) extents.insert(extents.begin() + axis, 1);
            return extents;
        };
        return {withLayout(reshaped(input, input.type(), expanded), std::move(layout))};
    }

private:
    Extents axes_;
    std::string letters_;
};

class Squeeze final : public ViewOperator {
public:
    explicit Squeeze(const OperatorSetup& setup) : axes_(axesFromStart(setup)), letters_(setup.text("axis_names")) {
        if (setup.has("axes") != setup.has("axis_names")) return;
        OperatorSetup::refuse("axes", "or 'axis_names' is required, and not both");
    }

    std::vector<TensorListView> views(const Workspace& workspace) const override {
        const TensorListView& input = workspace.inputs[0];
        std::vector<int> removed =
            letters_.empty() ? numberedAxes(axes_, input.shape().rank()) : namedAxes(letters_, input.layout());
        std::ranges::sort(removed, std::greater{});
        std::string layout = input.layout();
        for (const int axis : removed) {
            if (!layout.empty()) layout.erase(axis, 1);
        }
        const auto squeezed = [&](std::size_t sample) {
            Extents extents = extentsOf(input.shape()[sample]);
            for (const int axis : removed) extents.erase(extents.begin() + axis);
            return extents;
        };
        return {withLayout(reshaped(input, input.type(), squeezed), std::move(layout))};
    }

private:
    Extents axes_;
    std::string letters_;
};

/// Names the first axis F, which makes an argument's values those of a sequence's frames.
class PerFrame final : public ViewOperator {
public:
    explicit PerFrame(const OperatorSetup& setup) : replaces_(setup.flag("replace", false)) {}

    std::vector<TensorListView> views(const Workspace& workspace) const override {
        const TensorListView& input = workspace.inputs[0];
        if (input.shape().rank() == 0) throw std::invalid_argument("a scalar has no axis for frames");
        std::string layout = input.layout();
        if (!layout.empty() && layout.front() != 'F' && !replaces_) {
            OperatorSetup::refuse("replace", formatted("is needed, for the input has the layout '{}'", layout));
        }
        layout.resize(input.shape().rank(), '*');
        layout.front() = 'F';
        return {withLayout(input, std::move(layout))};
    }

private:
    bool replaces_;
};

}  // namespace

OperatorType perFrameType() {
    return {"PerFrame", makeOperator<PerFrame>, {{"replace", Parameter::Flag}}};
}

OperatorType reshapeType() {
    return {.name = "Reshape",
            .make = makeOperator<Reshape>,
            .parameters = {{"shape", Parameter::Integers, Parameter::PerSample},
                           {"rel_shape", Parameter::Reals, Parameter::PerSample},
                           {"src_dims", Parameter::Integers},
                           {"layout", Parameter::Text}},
            .inputs = {1, 2},
            .inputPlaces = {InputPlace::WithOperator, InputPlace::Host}};
}

OperatorType reinterpretType() {
    OperatorType type = reshapeType();
    type.name = "Reinterpret";
    type.parameters.push_back({"dtype", Parameter::Integer});
    return type;
}

OperatorType expandDimsType() {
    return {
        "ExpandDims", makeOperator<ExpandDims>, {{"axes", Parameter::Integers}, {"new_axis_names", Parameter::Text}}};
}

OperatorType squeezeType() {
    return {"Squeeze", makeOperator<Squeeze>, {{"axes", Parameter::Integers}, {"axis_names", Parameter::Text}}};
}

}  // namespace keel::pipeline
