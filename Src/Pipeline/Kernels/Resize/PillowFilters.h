#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>

#include "Pipeline/Kernels/Resize/Filters.h"

// Pillow's rule for 8-bit images. A filter widens as the image shrinks and is cut off at the image's edges. Its weights
// are worked out in fp64 and then rounded to fixed point.
namespace keel::kernels {

/// In the order of Pillow's codes.
enum class PillowFilter : std::uint8_t { Nearest, Lanczos, Bilinear, Bicubic, Box, Hamming };

/// The whole of a source axis is resampled to `wholeExtent` pixels, and `extent` of those are made, from `first` on.
struct PillowAxis {
    using Weight = std::int32_t;
    static constexpr int fractionBits = 22;

    int sourceExtent = 1;
    int extent = 1;
    PillowFilter filter = PillowFilter::Nearest;
    int wholeExtent = extent;
    int first = 0;

    KEEL_HOST_DEVICE bool picksPixels() const { return filter == PillowFilter::Nearest || wholeExtent == sourceExtent; }
    KEEL_HOST_DEVICE double step() const { return static_cast<double>(sourceExtent) / wholeExtent; }
    KEEL_HOST_DEVICE double stretch() const { return fmax(step(), 1.); }
    /// In source pixels.
    KEEL_HOST_DEVICE double radius() const {
        switch (filter) {
            case PillowFilter::Lanczos: return 3 * stretch();
            case PillowFilter::Bicubic: return 2 * stretch();
            case PillowFilter::Box: return stretch() / 2;
            default: return stretch();
        }
    }
    KEEL_HOST_DEVICE int taps() const {
        return picksPixels() ? 1 : static_cast<int>(fmin(ceil(2 * radius()) + 1, static_cast<double>(sourceExtent)));
    }
};

namespace filters {

KEEL_HOST_DEVICE inline double sinc(double x) {
    return x == 0 ? 1 : sin(std::numbers::pi * x) / (std::numbers::pi * x);
}

KEEL_HOST_DEVICE inline double curveAt(PillowFilter filter, double offset) {
    const double x = fabs(offset);
    switch (filter) {
        case PillowFilter::Lanczos: return x < 3 ? sinc(x) * sinc(x / 3) : 0;
        case PillowFilter::Bicubic:
            return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? ((2.5 - 0.5 * x) * x - 4) * x + 2 : 0;
        case PillowFilter::Box: return offset > -0.5 && offset <= 0.5 ? 1 : 0;
        // The window's constants are fp32 in Pillow too.
        case PillowFilter::Hamming:
            return x == 0 ? 1 : x < 1 ? sinc(x) * (0.54F + 0.46F * cos(std::numbers::pi * x)) : 0;
        default: return x < 1 ? 1 - x : 0;
    }
}

KEEL_HOST_DEVICE inline void tabulateFiltered(const PillowAxis& axis, const TapTable<std::int32_t>& table, int i) {
    const double centre = roundedProduct(axis.first + i + 0.5, axis.step());
    const auto edgeAt = [&](double position) {
        return clamped(static_cast<std::int64_t>(floor(position + 0.5)), axis.sourceExtent);
    };
    const int begin = edgeAt(centre - axis.radius());
    const int end = edgeAt(centre + axis.radius());
    const double squeeze = 1 / axis.stretch();
    const auto curveOf = [&](int pixel) { return curveAt(axis.filter, (pixel - centre + 0.5) * squeeze); };

    double total = 0;
    for (int pixel = begin; pixel < end; ++pixel) total += curveOf(pixel);
    const int first = table.first[i] = clamped(begin, axis.sourceExtent - table.taps);
    std::int32_t* weight = table.weights + std::int64_t{i} * table.taps;
    for (int pixel = first; pixel < first + table.taps; ++pixel) {
        const double share = pixel >= begin && pixel < end && total != 0 ? curveOf(pixel) / total : 0;
        *weight++ = static_cast<std::int32_t>(round(share * (1 << PillowAxis::fractionBits)));
    }
}

}  // namespace filters

/// Fills one worker's share of the axis's table.
KEEL_HOST_DEVICE inline void tabulate(const PillowAxis& axis, const TapTable<std::int32_t>& table, int worker,
                                      int workers) {
    if (!axis.picksPixels()) {
        for (int i = worker; i < axis.extent; i += workers) filters::tabulateFiltered(axis, table, i);
        return;
    }
    for (int i = worker; i < axis.extent; i += workers) table.weights[i] = 1 << PillowAxis::fractionBits;
    if (axis.wholeExtent == axis.sourceExtent) {
        for (int i = worker; i < axis.extent; i += workers) table.first[i] = axis.first + i;
    } else if (worker == 0) {
        // The drift of a running sum decides what is read on the border between two pixels.
        const double step = axis.step();
        double position = step / 2;
        for (int i = 0; i < axis.first; ++i) position += step;
        for (int i = 0; i < axis.extent; ++i, position += step) {
            table.first[i] = filters::clamped(static_cast<std::int64_t>(position), axis.sourceExtent - 1);
        }
    }
}

}  // namespace keel::kernels
