#include "Pipeline/Kernels/Augment/Filter.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "Common/Format.h"
#include "Pipeline/Operators/Augment/Augment.h"
#include "Pipeline/Operators/Axes.h"
#include "Pipeline/Operators/ForEachSample.h"

namespace keel::pipeline {
namespace {

/// The axes that a filter slides along. Frames and planes may come before them, and channels after.
struct SpatialAxes {
    int first = 0;
    int count = 0;

    explicit SpatialAxes(const TensorListView& batch) {
        const std::string& layout = batch.layout();
        const int rank = batch.shape().rank();
        const int end = layout.ends_with('C') ? rank - 1 : rank;
        first = layout.empty() ? 0 : static_cast<int>(std::min(layout.find_first_not_of("FC"), layout.size()));
        count = end - first;
        if ((count == 2 || count == 3) &&
            std::min<std::size_t>(layout.find_first_of("FC", first), rank) == std::size_t(end))
            return;
        throw std::invalid_argument(formatted(
            "it needs two or three spatial axes side by side, found {} axes and the layout '{}'", rank, layout));
    }
};

/// Its inputs are the images, the filters, and perhaps the value of a constant border.
class Filter final : public BatchOperator {
public:
    explicit Filter(const OperatorSetup& setup)
        : border_(static_cast<kernels::FilterBorder>(
              setup.choice("border", {"reflect_101", "reflect_1001", "wrap", "clamp", "constant"}))),
          staysInside_(setup.choice("mode", {"same", "valid"}) == 1),
          anchor_(setup.perSample("anchor", {-1})),
          type_(setup.type("dtype")) {}

    std::vector<OutputDescription> setup(const Workspace& workspace) const override {
        const TensorListView& input = workspace.inputs[0];
        refuseArgumentsByFrame(workspace);
        using enum DType;
        requireTypeAmong("the input", input.type(), {U8, I8, U16, I16, F16, BF16, F32});
        requireTypeAmong("the filter", workspace.inputs[1].type(), {F32});
        if (type_) requireTypeAmong("the argument 'dtype'", *type_, {input.type(), F32});
        if (workspace.inputs.size() > 2) requireTypeAmong("the fill value", workspace.inputs[2].type(), {input.type()});

        const SpatialAxes spatial{input};
        std::vector<TensorShape> shapes(workspace.batchSize);
        for (std::size_t i = 0; i < shapes.size(); ++i) {
            if (workspace.inputs.size() > 2 && workspace.inputs[2].shape()[i].elements() != 1) {
                throw SampleError(i, "the fill value must be a scalar");
            }
            const Axes axes = blameSample(i, [&] { return axesOf(workspace, i, spatial); });
            std::vector<std::int64_t> extents(input.shape()[i].extents().begin(), input.shape()[i].extents().end());
            for (int axis = 0; axis < spatial.count; ++axis) {
                extents[spatial.first + axis] = axes[axes.size() - spatial.count + axis].outputs;
            }
            shapes[i] = TensorShape{extents};
        }
        return {{type_.value_or(input.type()), std::move(shapes), input.layout()}};
    }

    void run(const Workspace& workspace) override {
        const SpatialAxes spatial{workspace.inputs[0]};
        std::vector<kernels::FilteredVolume> volumes;
        volumes.reserve(workspace.batchSize);
        for (std::size_t i = 0; i < workspace.batchSize; ++i) {
            const TensorView input = workspace.inputs[0][i];
            const TensorView output = workspace.outputs[0][i];
            const auto [depth, height, width] = axesOf(workspace, i, spatial);
            volumes.push_back(
                {input.data, output.data, input.type, output.type, border_, workspace.inputs[1][i].as<float>(),
                 workspace.inputs.size() > 2 ? workspace.inputs[2][i].data : nullptr, output.shape.elements(),
                 workspace.inputs[0].layout().ends_with('C') ? input.shape.width() : 1, depth, height, width});
        }
        launch(workspace.kernel, volumes);
    }

private:
    using Axes = std::array<kernels::FilterAxis, 3>;

    Axes axesOf(const Workspace& workspace, std::size_t sample, const SpatialAxes& spatial) const {
        const TensorShape& shape = workspace.inputs[0].shape()[sample];
        const TensorShape& filter = workspace.inputs[1].shape()[sample];
        if (filter.rank() != spatial.count || filter.elements() == 0) {
            throw std::invalid_argument(
                formatted("the filter needs {} axes with elements, found {}", spatial.count, toString(filter)));
        }
        const std::vector<std::int64_t> anchors = wholeNumbers("anchor", anchor_.values(workspace, sample));
        if (anchors.size() != 1 && std::ssize(anchors) != spatial.count) {
            OperatorSetup::refuse("anchor", formatted("needs 1 or {} values, found {}", spatial.count, anchors.size()));
        }
        Axes axes;
        for (int i = 0; i < spatial.count; ++i) {
            const std::int64_t extent = shape[spatial.first + i];
            const std::int64_t taps = filter[i];
            const std::int64_t anchor = staysInside_ ? 0 : anchors[anchors.size() == 1 ? 0 : i];
            if (anchor < -1 || anchor >= taps) {
                OperatorSetup::refuse("anchor", formatted("has {}, outside the filter {}", anchor, toString(filter)));
            }
            if (staysInside_ && taps > extent) {
                throw std::invalid_argument(
                    formatted("the filter {} does not fit in {}", toString(filter), toString(shape)));
            }
            axes[axes.size() - spatial.count + i] = {extent, staysInside_ ? extent - taps + 1 : extent, taps,
                                                     anchor == -1 ? taps / 2 : anchor};
        }
        return axes;
    }

    kernels::FilterBorder border_;
    bool staysInside_;
    SampleArgument anchor_;
    std::optional<DType> type_;
};

}  // namespace

OperatorType filterType() {
    return {.name = "experimental__Filter",
            .make = makeOperator<Filter>,
            .parameters = {{"anchor", Parameter::Integers, Parameter::PerSample},
                           {"border", Parameter::Text},
                           {"mode", Parameter::Text},
                           {"dtype", Parameter::Integer}},
            .inputs = {2, 3}};
}

}  // namespace keel::pipeline
