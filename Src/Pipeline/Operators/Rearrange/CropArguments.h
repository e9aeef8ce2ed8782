#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "Pipeline/Kernels/Rearrange/Window.h"
#include "Pipeline/OperatorType.h"

namespace keel::pipeline {

/// What Crop and CropMirrorNormalize share.
class CropArguments {
public:
    static std::vector<Parameter> parameters();

    explicit CropArguments(const OperatorSetup& setup);

    /// Crops each sample's window.
    void apply(std::span<kernels::Window> windows, std::string_view layout, const Workspace& workspace) const;
    /// One for all channels, or one for each. They count only if a window may overhang.
    const std::vector<float>& fillValues() const noexcept { return fillValues_; }

private:
    enum class Rounding : std::uint8_t { Nearest, Truncate, Floor };
    enum class Policy : std::uint8_t { Error, Pad, Trim };
    /// Depth, height and width. Zero keeps a whole axis.
    using Extents = std::array<std::int64_t, 3>;

    Extents extentsOf(const Workspace& workspace, std::size_t sample) const;
    std::int64_t startOf(int dimension, std::int64_t slack, const Workspace& workspace, std::size_t sample) const;

    SampleArgument crop_;
    std::array<SampleArgument, 3> extents_;
    std::array<SampleArgument, 3> positions_;
    Rounding rounding_;
    Policy policy_;
    std::vector<float> fillValues_;
};

}  // namespace keel::pipeline
