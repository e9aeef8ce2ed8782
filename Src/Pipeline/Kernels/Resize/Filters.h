#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>

#include "Compute/Arithmetic.h"
#include "Pipeline/Kernels/Batch/RoundedProduct.h"

// Which source pixels make an output pixel, and with what weights. The rule is DALI's on the CPU, down to the order of
// its fp32 operations, which decides what is read when a position lands on the border between two pixels.
namespace keel::kernels {

/// In the order of DALI's interpolation types. Linear and triangular are the same filter.
enum class Filter : std::uint8_t { Nearest, Linear, Cubic, Lanczos3, Triangular, Gaussian };

/// How one axis is resampled. Output pixel i is centred on the source position shift + origin + (i + 1/2) * step.
struct ResampledAxis {
    using Weight = float;

    int sourceExtent = 1;
    int extent = 1;
    int shift = 0;
    float origin = 0;
    float step = 1;  ///< Negative for a flip.
    Filter filter = Filter::Nearest;
    float width = 1;           ///< Of the filter, in source pixels.
    bool accumulates = false;  ///< Whether nearest finds its positions by adding the step again and again.

    /// A filter is a polyline through its curve, of this many pieces.
    KEEL_HOST_DEVICE int pieces() const {
        return filter == Filter::Cubic ? 128 : filter == Filter::Lanczos3 ? 192 : filter == Filter::Gaussian ? 64 : 2;
    }
    KEEL_HOST_DEVICE float piecesPerPixel() const { return static_cast<float>(pieces()) / width; }
    KEEL_HOST_DEVICE float radius() const {
        return filter == Filter::Nearest ? 0 : static_cast<float>(pieces()) / 2 / piecesPerPixel();
    }
    /// How many pixels the filter covers, inside the source or not.
    KEEL_HOST_DEVICE int support() const {
        return filter == Filter::Nearest ? 1 : static_cast<int>(ceilf(static_cast<float>(pieces()) / piecesPerPixel()));
    }
    KEEL_HOST_DEVICE int taps() const { return support() < sourceExtent ? support() : sourceExtent; }
};

/// Output pixel i is the sum over t of weights[i * taps + t] * source[first[i] + t]. Every tap is inside the source,
/// and `first` is monotonic.
template <class Weight>
struct TapTable {
    int* first = nullptr;
    Weight* weights = nullptr;
    int taps = 0;
};

namespace filters {

/// sinc(x) * sinc(x / 3), with one sine by the triple-angle formula.
KEEL_HOST_DEVICE inline float lanczos3(float x) {
    const float angle = std::numbers::pi_v<float> / 3 * x;
    const float sine = sinf(angle);
    return x == 0 ? 1 : (3 - 4 * sine * sine) * sine * sine / (3 * angle * angle);
}

/// The curve at one of its polyline's corners, which are counted from the centre.
KEEL_HOST_DEVICE inline float curveAt(Filter filter, float corner) {
    const float x = fabsf(corner) / 32;
    switch (filter) {
        case Filter::Cubic:
            return x <= 1 ? (1.5F * x - 2.5F) * x * x + 1 : x < 2 ? ((2.5F - 0.5F * x) * x - 4) * x + 2 : 0;
        case Filter::Lanczos3: return x < 3 ? lanczos3(x) : 0;
        case Filter::Gaussian: return x <= 1 ? expf(-4 * x * x) : 0;
        default: return corner == 0 ? 1 : 0;
    }
}

/// The weight of a pixel this far past the filter's start.
KEEL_HOST_DEVICE inline float weightAt(const ResampledAxis& axis, float distance) {
    const float position = roundedProduct(distance, axis.piecesPerPixel());
    const float whole = floorf(position);
    const float corner = whole - static_cast<float>(axis.pieces()) / 2;
    const float before = curveAt(axis.filter, corner);
    return before + roundedProduct(position - whole, curveAt(axis.filter, corner + 1) - before);
}

KEEL_HOST_DEVICE inline int clamped(std::int64_t index, int last) {
    return index < 0 ? 0 : index > last ? last : static_cast<int>(index);
}

KEEL_HOST_DEVICE inline void tabulateNearest(const ResampledAxis& axis, const TapTable<float>& table, int i,
                                             float position) {
    table.first[i] = clamped(axis.shift + static_cast<std::int64_t>(floorf(position)), axis.sourceExtent - 1);
    table.weights[i] = 1;
}

KEEL_HOST_DEVICE inline void tabulateFiltered(const ResampledAxis& axis, const TapTable<float>& table, int i) {
    const float start =
        roundedProduct(static_cast<float>(i), axis.step) + (axis.origin + (0.5F * axis.step - 0.5F - axis.radius()));
    const float whole = ceilf(start);
    const std::int64_t leftmost = axis.shift + static_cast<std::int64_t>(whole);
    const int first = table.first[i] = clamped(leftmost, axis.sourceExtent - table.taps);

    float* const weights = table.weights + std::int64_t{i} * table.taps;
    for (int tap = 0; tap < table.taps; ++tap) weights[tap] = 0;
    float total = 0;
    for (int k = 0, support = axis.support(); k < support; ++k) {
        const float weight = weightAt(axis, whole - start + static_cast<float>(k));
        // A pixel outside the source gives its weight to the one at the edge.
        weights[clamped(leftmost + k, axis.sourceExtent - 1) - first] += weight;
        total += weight;
    }
    for (int tap = 0; tap < table.taps; ++tap) weights[tap] /= total;
}

}  // namespace filters

/// Fills one worker's share of the axis's table.
KEEL_HOST_DEVICE inline void tabulate(const ResampledAxis& axis, const TapTable<float>& table, int worker,
                                      int workers) {
    using namespace filters;
    if (axis.filter != Filter::Nearest) {
        for (int i = worker; i < axis.extent; i += workers) tabulateFiltered(axis, table, i);
    } else if (!axis.accumulates) {
        for (int i = worker; i < axis.extent; i += workers) {
            tabulateNearest(axis, table, i, axis.origin + roundedProduct(static_cast<float>(i) + 0.5F, axis.step));
        }
    } else if (worker == 0) {
        float position = axis.origin + 0.5F * axis.step;
        for (int i = 0; i < axis.extent; ++i, position += axis.step) tabulateNearest(axis, table, i, position);
    }
}

}  // namespace keel::kernels
