#include "Pipeline/Operators/Rearrange/SliceArguments.h"

#include <cmath>
#include <numeric>
#include <stdexcept>

#include "Common/Format.h"
#include "Pipeline/Kernels/Batch/Elements.h"
#include "Pipeline/Operators/Axes.h"

// Products are fp32 or fp64 where they are in DALI, so that bounds round as they do there.
namespace keel::pipeline {

SliceArguments::Bound::Bound(const OperatorSetup& setup, std::initializer_list<std::string_view> names) {
    for (const std::string_view candidate : names) {
        if (!setup.has(candidate)) continue;
        if (!name.empty()) OperatorSetup::refuse(candidate, formatted("cannot be given with '{}'", name));
        if (setup.spec().inputs.size() > 1) {
            OperatorSetup::refuse(candidate, "cannot be given with an anchor and a shape as inputs");
        }
        name = candidate;
        argument = setup.perSample(name);
    }
}

std::vector<double> SliceArguments::Bound::valuesOf(std::size_t axes, const Workspace& workspace,
                                                    std::size_t sample) const {
    std::vector<double> values = argument.values(workspace, sample);
    if (values.size() == 1) values.resize(axes, values.front());
    if (values.empty() || values.size() == axes) return values;
    OperatorSetup::refuse(name, formatted("needs a value for each of {} axes, found {}", axes, values.size()));
}

std::vector<Parameter> SliceArguments::parameters() {
    using enum Parameter::Kind;
    constexpr auto perSample = Parameter::PerSample;
    return {{"axes", Integers, perSample},  {"axis_names", Text},
            {"start", Integers, perSample}, {"rel_start", Reals, perSample},
            {"end", Integers, perSample},   {"rel_end", Reals, perSample},
            {"shape", Integers, perSample}, {"rel_shape", Reals, perSample},
            {"normalized_anchor", Flag},    {"normalized_shape", Flag}};
}

SliceArguments::SliceArguments(const OperatorSetup& setup)
    : axes_(setup.perSample("axes")),
      axisNames_(setup.text("axis_names", "WH")),
      start_(setup, {"start", "rel_start"}),
      end_(setup, {"end", "rel_end", "shape", "rel_shape"}),
      isAnchorRelative_(setup.flag("normalized_anchor", true)),
      isShapeRelative_(setup.flag("normalized_shape", true)) {
    if (axes_.isGiven() && setup.has("axis_names")) OperatorSetup::refuse("axis_names", "cannot be given with 'axes'");
    if (start_.name.empty() && end_.name.empty() && setup.spec().inputs.size() != 3) {
        throw std::invalid_argument(
            "expected bounds: arguments such as 'start' and 'shape', or an anchor and a shape as two more inputs");
    }
}

std::vector<int> SliceArguments::axesOf(int rank, std::string_view layout, const Workspace& workspace,
                                        std::size_t sample) const {
    std::vector<int> axes = axes_.isGiven() ? numberedAxes(wholeNumbers("axes", axes_.values(workspace, sample)), rank)
                                            : namedAxes(axisNames_, layout);
    if (axes.empty()) {
        axes.resize(rank);
        std::iota(axes.begin(), axes.end(), 0);
    }
    return axes;
}

std::vector<SliceArguments::Ends> SliceArguments::namedEnds(const std::vector<double>& extents,
                                                            const Workspace& workspace, std::size_t sample) const {
    const std::vector<double> starts = start_.valuesOf(extents.size(), workspace, sample);
    const std::vector<double> ends = end_.valuesOf(extents.size(), workspace, sample);
    std::vector<Ends> all;
    for (std::size_t i = 0; i < extents.size(); ++i) {
        const auto absolute = [&](const Bound& bound, double value) -> double {
            return bound.isRelative() ? static_cast<float>(value) * static_cast<float>(extents[i]) : value;
        };
        const double start = starts.empty() ? 0 : absolute(start_, starts[i]);
        if (ends.empty()) {
            all.push_back({start, extents[i]});
        } else if (end_.name.ends_with("end")) {
            all.push_back({start, absolute(end_, ends[i])});
        } else if (!starts.empty() && start_.isRelative() && end_.isRelative()) {
            all.push_back({start, (starts[i] + ends[i]) * extents[i]});
        } else {
            all.push_back({start, start + absolute(end_, ends[i])});
        }
    }
    return all;
}

std::vector<SliceArguments::Ends> SliceArguments::endsFromInputs(const std::vector<double>& extents,
                                                                 const Workspace& workspace, std::size_t sample) const {
    const TensorView anchor = workspace.inputs[1][sample];
    const TensorView shape = workspace.inputs[2][sample];
    if (anchor.shape.elements() != std::ssize(extents) || shape.shape.elements() != std::ssize(extents)) {
        throw std::invalid_argument(formatted("expected an anchor and a shape for {} axes, found {} and {} values",
                                              extents.size(), anchor.shape.elements(), shape.shape.elements()));
    }
    // Integers are never fractions of the extent.
    const auto isReal = [](DType type) { return isFloating(type) || type == DType::F64; };
    const bool scalesAnchor = isAnchorRelative_ && isReal(anchor.type);
    const bool scalesShape = isShapeRelative_ && isReal(shape.type);
    std::vector<Ends> all;
    for (std::int64_t i = 0; i < std::ssize(extents); ++i) {
        const auto first = kernels::loadAs<double>(anchor.type, anchor.data, i);
        const auto length = kernels::loadAs<double>(shape.type, shape.data, i);
        const double start = scalesAnchor ? first * extents[i] : first;
        const double scaledLength = scalesShape ? length * extents[i] : length;
        all.push_back({start, scalesAnchor && scalesShape ? (first + length) * extents[i] : start + scaledLength});
    }
    return all;
}

std::vector<Interval> SliceArguments::intervalsOf(const TensorShape& shape, std::string_view layout,
                                                  const Workspace& workspace, std::size_t sample) const {
    const std::vector<int> axes = axesOf(shape.rank(), layout, workspace, sample);
    std::vector<double> extents(axes.size());
    for (std::size_t i = 0; i < axes.size(); ++i) extents[i] = static_cast<double>(shape[axes[i]]);
    const std::vector<Ends> ends = workspace.inputs.size() == 1 ? namedEnds(extents, workspace, sample)
                                                                : endsFromInputs(extents, workspace, sample);

    std::vector<Interval> intervals(shape.rank());
    for (int axis = 0; axis < shape.rank(); ++axis) intervals[axis].extent = shape[axis];
    for (std::size_t i = 0; i < axes.size(); ++i) {
        constexpr auto farthest = static_cast<double>(TensorShape::maxElements);
        const auto [start, end] = ends[i];
        if (!(start >= -farthest && end <= farthest && std::round(start) <= std::round(end))) {
            throw std::invalid_argument(
                formatted("expected a slice that starts before it ends, within 2^56 places; found {} to {} on axis {}",
                          start, end, axes[i]));
        }
        intervals[axes[i]] = {std::llround(start), std::llround(end) - std::llround(start)};
    }
    return intervals;
}

}  // namespace keel::pipeline
