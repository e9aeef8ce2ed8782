#pragma once

#include <array>
#include <span>

#include "Pipeline/Kernels/Resize/Filters.h"

namespace keel::pipeline {

/// The stretch of a source axis, in pixels, that becomes `extent` pixels. It is flipped if it ends before it starts.
struct AxisMapping {
    float start = 0;
    float end = 0;
    int extent = 0;
};

/// For height and width, or for depth, height and width.
template <class T>
using PerAxis = std::array<T, 3>;

struct FilterChoice {
    kernels::Filter shrinking;
    kernels::Filter growing;
    bool antialias;
};

/// How to resample a source that is not empty.
PerAxis<kernels::ResampledAxis> resampledAxes(std::span<const std::int64_t> source,
                                              const PerAxis<AxisMapping>& mappings, const FilterChoice& filters);

}  // namespace keel::pipeline
