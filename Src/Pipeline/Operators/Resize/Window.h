#pragma once

#include <array>
#include <span>

#include "Kernels/Resize/Filters.h"

namespace keel::pipeline {

/// The stretch of a source axis, in pixels, that becomes `extent` pixels. It is flipped if it ends before it starts.
struct Window {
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

/// How to resample windows of a source that is not empty.
PerAxis<kernels::ResampledAxis> resampledAxes(std::span<const std::int64_t> source, const PerAxis<Window>& windows,
                                              const FilterChoice& filters);

}  // namespace keel::pipeline
