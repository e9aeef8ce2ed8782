#include "Pipeline/Operators/Rearrange/CropArguments.h"

#include <algorithm>
#include <cmath>

#include "Common/Format.h"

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
    std::vector<Parameter> all{{"crop", Parameter::Reals, Parameter::PerSample}, {"rounding", Parameter::Text}};
    for (const auto& names : {extentNames, positionNames}) {
        for (const char* const name : names) all.push_back({name, Parameter::Real, Parameter::PerSample});
    }
    return all;
}

CropArguments::CropArguments(const OperatorSetup& setup)
    : crop_(setup.perSample("crop")),
      rounding_(static_cast<Rounding>(setup.choice("rounding", {"round", "truncate", "floor"}))) {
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

std::array<Interval, 3> CropArguments::intervalsOf(const Extents& whole, const Workspace& workspace,
                                                   std::size_t sample) const {
    const Extents extents = extentsOf(workspace, sample);
    std::array<Interval, 3> intervals;
    for (int i = 0; i < 3; ++i) {
        intervals[i] = extents[i] == 0 ? Interval{0, whole[i]}
                                       : Interval{startOf(i, whole[i] - extents[i], workspace, sample), extents[i]};
    }
    return intervals;
}

}  // namespace keel::pipeline
