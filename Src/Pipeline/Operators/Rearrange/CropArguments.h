#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "Pipeline/OperatorType.h"
#include "Pipeline/Operators/Rearrange/Interval.h"

namespace keel::pipeline {

/// The size and the place of a crop.
class CropArguments {
public:
    /// Depth, height and width.
    using Extents = std::array<std::int64_t, 3>;

    static std::vector<Parameter> parameters();

    explicit CropArguments(const OperatorSetup& setup);

    /// They may overhang.
    std::array<Interval, 3> intervalsOf(const Extents& whole, const Workspace& workspace, std::size_t sample) const;

private:
    enum class Rounding : std::uint8_t { Nearest, Truncate, Floor };

    /// Zero keeps a whole axis.
    Extents extentsOf(const Workspace& workspace, std::size_t sample) const;
    std::int64_t startOf(int dimension, std::int64_t slack, const Workspace& workspace, std::size_t sample) const;

    SampleArgument crop_;
    std::array<SampleArgument, 3> extents_;
    std::array<SampleArgument, 3> positions_;
    Rounding rounding_;
};

}  // namespace keel::pipeline
