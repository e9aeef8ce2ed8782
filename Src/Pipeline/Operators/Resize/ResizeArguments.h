#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "Pipeline/OperatorType.h"
#include "Pipeline/Operators/Resize/AxisMapping.h"

namespace keel::pipeline {

/// The region to resize, and the size that it gets.
class ResizeArguments {
public:
    enum class Mode : std::uint8_t { Default, Stretch, NotLarger, NotSmaller };
    using Extents = std::span<const std::int64_t>;

    static std::vector<Parameter> parameters();

    explicit ResizeArguments(const OperatorSetup& setup);

    PerAxis<AxisMapping> mappingsOf(const Workspace& workspace, std::size_t sample, Extents source) const;

private:
    void readSize(const OperatorSetup& setup);
    PerAxis<float> wantedFor(const Workspace& workspace, std::size_t sample, int rank) const;
    PerAxis<AxisMapping> regionOf(const Workspace& workspace, std::size_t sample, Extents source) const;

    Mode mode_;
    std::string_view sizeName_;
    SampleArgument size_;
    PerAxis<SampleArgument> axisSizes_;
    std::vector<double> limits_;
    SampleArgument roiStart_;
    SampleArgument roiEnd_;
    bool isRoiRelative_;
    bool hasSubpixelScale_;
};

}  // namespace keel::pipeline
