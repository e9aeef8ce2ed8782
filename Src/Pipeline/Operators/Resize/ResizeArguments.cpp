#include "Pipeline/Operators/Resize/ResizeArguments.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <stdexcept>
#include <utility>

#include "Common/Format.h"
#include "Pipeline/Kernels/Resize/Resample.h"

// Lengths are fp32 and scales fp64 where they are in DALI, so that sizes round as they do there.
namespace keel::pipeline {
namespace {

using Mode = ResizeArguments::Mode;

constexpr PerAxis<const char*> axisNames{"resize_z", "resize_y", "resize_x"};
constexpr float farthest = 1e9F;

/// The lengths of a region, and those that the arguments want for it. Zero is unset, and a negative one flips.
struct Request {
    int rank = 0;
    PerAxis<float> region{};
    PerAxis<float> wanted{};
    PerAxis<float> limit{};

    bool isSet(int axis) const { return wanted[axis] != 0 && region[axis] != 0; }
    double scale(int axis) const { return region[axis] == 0 ? 1 : wanted[axis] / region[axis]; }
};

/// One scale for all axes: the least or the greatest that is wanted, within the limits.
PerAxis<float> keepingAspect(const Request& request, Mode mode) {
    std::optional<double> chosen;
    for (int axis = 0; axis < request.rank; ++axis) {
        const double own = std::abs(request.scale(axis));
        if (request.isSet(axis) && (!chosen || (mode == Mode::NotLarger ? own < *chosen : own > *chosen))) chosen = own;
    }
    double scale = *chosen;
    for (int axis = 0; axis < request.rank; ++axis) {
        if (request.limit[axis] > 0) scale = std::min(scale, double{request.limit[axis]} / request.region[axis]);
    }
    PerAxis<float> lengths = request.wanted;
    for (int axis = 0; axis < request.rank; ++axis) {
        if (request.isSet(axis) && std::abs(request.scale(axis)) == scale) continue;
        lengths[axis] = static_cast<float>(request.region[axis] * std::copysign(scale, request.scale(axis)));
    }
    return lengths;
}

/// The output's lengths, before they are rounded.
PerAxis<float> lengthsOf(const Request& request, Mode mode) {
    int set = 0;
    double product = 1;
    for (int axis = 0; axis < request.rank; ++axis) {
        if (!request.isSet(axis)) continue;
        ++set;
        product *= std::abs(request.scale(axis));
    }
    if (set == 0) return request.region;
    if (mode == Mode::NotLarger || mode == Mode::NotSmaller) return keepingAspect(request, mode);

    const double unsetScale = mode == Mode::Stretch ? 1 : std::pow(product, 1. / set);
    PerAxis<float> lengths = request.wanted;
    for (int axis = 0; axis < request.rank; ++axis) {
        float& length = lengths[axis];
        if (!request.isSet(axis)) length = static_cast<float>(request.region[axis] * unsetScale);
        if (request.limit[axis] > 0) length = std::clamp(length, -request.limit[axis], request.limit[axis]);
    }
    return lengths;
}

/// Scales a stretch about its centre, so that rounding its length to whole pixels does not change the magnification.
void keepMagnification(AxisMapping& mapping, float length) {
    constexpr double most = 10;
    const double factor = std::min(mapping.extent / double{length}, most);
    const double centre = (double{mapping.start} + mapping.end) / 2;
    for (float* const edge : {&mapping.start, &mapping.end}) {
        *edge = static_cast<float>(std::clamp<double>(centre + (*edge - centre) * factor, -farthest, farthest));
    }
}

float checked(std::string_view name, double value) {
    if (std::abs(value) <= farthest) return static_cast<float>(value);
    OperatorSetup::refuse(name, formatted("has {}; expected a number from -{} to {}", value, farthest, farthest));
}

/// One value serves for all axes.
PerAxis<float> perAxis(std::string_view name, const std::vector<double>& values, int rank) {
    if (values.size() != 1 && std::ssize(values) != rank) {
        OperatorSetup::refuse(name, formatted("needs 1 or {} values, found {}", rank, values.size()));
    }
    PerAxis<float> spread{};
    for (int axis = 0; axis < rank; ++axis) spread[axis] = checked(name, values[values.size() == 1 ? 0 : axis]);
    return spread;
}

}  // namespace

std::vector<Parameter> ResizeArguments::parameters() {
    using enum Parameter::Kind;
    constexpr auto perSample = Parameter::PerSample;
    return {{"size", Reals, perSample},
            {"resize_shorter", Real, perSample},
            {"resize_longer", Real, perSample},
            {"resize_x", Real, perSample},
            {"resize_y", Real, perSample},
            {"resize_z", Real, perSample},
            {"mode", Text},
            {"max_size", Reals},
            {"subpixel_scale", Flag},
            {"roi_start", Reals, perSample},
            {"roi_end", Reals, perSample},
            {"roi_relative", Flag}};
}

ResizeArguments::ResizeArguments(const OperatorSetup& setup)
    : mode_(static_cast<Mode>(setup.choice("mode", {"default", "stretch", "not_larger", "not_smaller"}))),
      roiStart_(setup.perSample("roi_start")),
      roiEnd_(setup.perSample("roi_end")),
      isRoiRelative_(setup.flag("roi_relative", false)),
      hasSubpixelScale_(setup.flag("subpixel_scale", true)) {
    readSize(setup);
    // A limit that is too large to matter may be infinite.
    for (const float limit : setup.reals("max_size")) limits_.push_back(std::min(limit, farthest));
    if (roiStart_.isGiven() != roiEnd_.isGiven()) {
        OperatorSetup::refuse(roiEnd_.isGiven() ? "roi_start" : "roi_end", "is missing; a region needs both ends");
    }
}

void ResizeArguments::readSize(const OperatorSetup& setup) {
    const char* given = nullptr;
    for (int axis = 0; axis < 3; ++axis) {
        axisSizes_[axis] = setup.perSample(axisNames[axis], {0});
        if (axisSizes_[axis].isGiven()) given = axisNames[axis];
    }
    for (const char* const name : {"size", "resize_shorter", "resize_longer"}) {
        if (!setup.has(name)) continue;
        if (given != nullptr) OperatorSetup::refuse(name, formatted("cannot be given with '{}'", given));
        sizeName_ = given = name;
        size_ = setup.perSample(name);
    }
    if (given == nullptr) {
        OperatorSetup::refuse("size", "is missing, and so are resize_shorter, resize_longer and resize_x, y and z");
    }
    if (size_.isGiven() && sizeName_ != "size") {
        if (setup.has("mode")) OperatorSetup::refuse("mode", formatted("cannot be given with '{}'", given));
        mode_ = sizeName_ == "resize_shorter" ? Mode::NotSmaller : Mode::NotLarger;
    }
}

PerAxis<float> ResizeArguments::wantedFor(const Workspace& workspace, std::size_t sample, int rank) const {
    if (size_.isGiven()) return perAxis(sizeName_, size_.values(workspace, sample), rank);
    PerAxis<float> wanted{};
    for (int axis = 0, named = 3 - rank; axis < rank; ++axis, ++named) {
        wanted[axis] = checked(axisNames[named], axisSizes_[named].scalar(workspace, sample));
    }
    return wanted;
}

PerAxis<AxisMapping> ResizeArguments::regionOf(const Workspace& workspace, std::size_t sample, Extents source) const {
    constexpr float thinnest = 1e-3F;
    const int rank = static_cast<int>(source.size());
    PerAxis<AxisMapping> region;
    for (int axis = 0; axis < rank; ++axis) region[axis].end = static_cast<float>(source[axis]);
    if (!roiStart_.isGiven()) return region;

    const PerAxis<float> starts = perAxis("roi_start", roiStart_.values(workspace, sample), rank);
    const PerAxis<float> ends = perAxis("roi_end", roiEnd_.values(workspace, sample), rank);
    for (int axis = 0; axis < rank; ++axis) {
        if (source[axis] == 0) continue;
        const double unit = isRoiRelative_ ? static_cast<double>(source[axis]) : 1;
        const double start = starts[axis] * unit;
        const double end = ends[axis] * unit;
        const double margin = std::abs(end - start) < thinnest ? std::copysign(thinnest / 2, end - start) : 0;
        region[axis] = {checked("roi_start", start - margin), checked("roi_end", end + margin)};
    }
    return region;
}

PerAxis<AxisMapping> ResizeArguments::mappingsOf(const Workspace& workspace, std::size_t sample, Extents source) const {
    const int rank = static_cast<int>(source.size());
    PerAxis<AxisMapping> mappings = regionOf(workspace, sample, source);
    Request request{.rank = rank, .wanted = wantedFor(workspace, sample, rank)};
    if (!limits_.empty()) request.limit = perAxis("max_size", limits_, rank);
    for (int axis = 0; axis < rank; ++axis) {
        AxisMapping& mapping = mappings[axis];
        if (mapping.end < mapping.start) {
            std::swap(mapping.start, mapping.end);
            request.wanted[axis] = -request.wanted[axis];
        }
        request.region[axis] = mapping.end - mapping.start;
    }

    const PerAxis<float> lengths = lengthsOf(request, mode_);
    const int least = workspace.inputs[0].shape()[sample].elements() == 0 ? 0 : 1;
    for (int axis = 0; axis < rank; ++axis) {
        AxisMapping& mapping = mappings[axis];
        const float length = std::abs(lengths[axis]);
        if (!(length <= kernels::largestResampledExtent)) {
            throw std::invalid_argument(formatted("expected an output extent of at most {}, found {}",
                                                  kernels::largestResampledExtent, length));
        }
        mapping.extent = std::max(least, static_cast<int>(std::round(length)));
        if (lengths[axis] < 0) std::swap(mapping.start, mapping.end);
        if (hasSubpixelScale_ && static_cast<float>(mapping.extent) != length) keepMagnification(mapping, length);
    }
    return mappings;
}

}  // namespace keel::pipeline
