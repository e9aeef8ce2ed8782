#include "Pipeline/Operators/Rearrange/CropArguments.h"

#include <algorithm>
#include <cmath>

#include "Common/Format.h"
#include "Pipeline/Operators/Axes.h"

namespace keel::pipeline {
namespace {

constexpr std::array extentNames{"crop_d", "crop_h", "crop_w"};
constexpr std::array positionNames{"crop_pos_z", "crop_pos_y", "crop_pos_x"};

std::int64_t wholeExtent(double extent, std::string_view name, std::size_t sample) {
    if (extent <= TensorShape::maxElements) return static_cast<std::int64_t>(std::max(extent, 0.0));
    throw SampleError(sample, formatted("the argument '{}' needs extents up to 2^56, found {}", name, extent));
}

}  // namespace

std::vector<Parameter> CropArguments::parameters() {
    std::vector<Parameter> all{{"crop", Parameter::Reals, Parameter::PerSample},
                               {"rounding", Parameter::Text},
                               {"out_of_bounds_policy", Parameter::Text},
                               {"fill_values", Parameter::Reals}};
    for (const auto& names : {extentNames, positionNames}) {
        for (const char* const name : names) all.push_back({name, Parameter::Real, Parameter::PerSample});
    }
    return all;
}

CropArguments::CropArguments(const OperatorSetup& setup)
    : crop_(setup.perSample("crop")),
      rounding_(static_cast<Rounding>(setup.choice("rounding", {"round", "truncate", "floor"}))),
      policy_(static_cast<Policy>(setup.choice("out_of_bounds_policy", {"error", "pad", "trim_to_shape"}))),
      fillValues_(setup.reals("fill_values")) {
    if (policy_ != Policy::Pad || fillValues_.empty()) fillValues_ = {0};
    for (int i = 0; i < 3; ++i) {
        extents_[i] = setup.perSample(extentNames[i], {0});
        positions_[i] = setup.perSample(positionNames[i], {0.5});
        if (!extents_[i].isGiven()) continue;
        if (crop_.isGiven()) OperatorSetup::refuse(extentNames[i], "cannot be given with 'crop'");
        for (const char* const partner : {"crop_h", "crop_w"}) {
            if (!setup.has(partner)) OperatorSetup::refuse(extentNames[i], formatted("needs '{}' too", partner));
        }
    }
    if (crop_.isGiven() && !crop_.isPerSample()) {
        const std::size_t count = setup.reals("crop").size();
        if (count != 2 && count != 3) OperatorSetup::refuse("crop", formatted("needs 2 or 3 values, found {}", count));
    }
}

CropArguments::Extents CropArguments::extentsOf(const Workspace& workspace, std::size_t sample) const {
    Extents extents{};
    if (!crop_.isGiven()) {
        for (int i = 0; i < 3; ++i)
            extents[i] = wholeExtent(extents_[i].scalar(workspace, sample), extentNames[i], sample);
        return extents;
    }
    const std::vector<double> given = crop_.values(workspace, sample);
    if (given.size() != 2 && given.size() != 3) {
        throw SampleError(sample, formatted("the argument 'crop' needs 2 or 3 values, found {}", given.size()));
    }
    std::ranges::transform(given, extents.end() - given.size(),
                           [sample](double extent) { return wholeExtent(extent, "crop", sample); });
    return extents;
}

std::int64_t CropArguments::startOf(int dimension, std::int64_t slack, const Workspace& workspace,
                                    std::size_t sample) const {
    const double position = positions_[dimension].scalar(workspace, sample);
    if (!(position >= 0 && position <= 1)) {
        throw SampleError(sample, formatted("the argument '{}' needs a value from 0 to 1, found {}",
                                            positionNames[dimension], static_cast<float>(position)));
    }
    const double start = position * static_cast<double>(slack);
    if (rounding_ == Rounding::Nearest) return std::llround(start);
    return static_cast<std::int64_t>(rounding_ == Rounding::Floor ? std::floor(start) : start);
}

void CropArguments::apply(std::span<kernels::Window> windows, std::string_view layout,
                          const Workspace& workspace) const {
    // Where there is no depth, the frames of a sequence stand in for it.
    const std::array axes{axisOf(layout, axisOf(layout, 'D') >= 0 ? 'D' : 'F'), axisOf(layout, 'H'),
                          axisOf(layout, 'W')};
    const bool extentsVary = crop_.isPerSample() || std::ranges::any_of(extents_, &SampleArgument::isPerSample);
    Extents extents{};
    for (std::size_t sample = 0; sample < windows.size(); ++sample) {
        if (sample == 0 || extentsVary) extents = extentsOf(workspace, sample);
        for (int i = 0; i < 3; ++i) {
            if (axes[i] < 0 || extents[i] == 0) continue;
            const std::int64_t whole = windows[sample].axes[axes[i]].extent;
            const std::int64_t start = startOf(i, whole - extents[i], workspace, sample);
            if (extents[i] <= whole || policy_ == Policy::Pad) {
                windows[sample].select(axes[i], start, extents[i]);
            } else if (policy_ == Policy::Error) {
                throw SampleError(
                    sample, formatted("a crop of {} along {} does not fit the shape {}; see 'out_of_bounds_policy'",
                                      extents[i], layout[axes[i]], toString(workspace.inputs[0].shape()[sample])));
            }
        }
    }
}

}  // namespace keel::pipeline
