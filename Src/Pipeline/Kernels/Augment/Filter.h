#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>
#include <vector>

#include "Compute/KernelContext.h"
#include "Pipeline/Kernels/Batch/Elements.h"
#include "Pipeline/Kernels/Batch/RoundedProduct.h"

namespace keel::kernels {

/// What lies past the ends of abcd.
enum class FilterBorder : std::uint8_t {
    Reflect101,   ///< cb|abcd|cb
    Reflect1001,  ///< ba|abcd|dc
    Wrap,         ///< cd|abcd|ab
    Clamp,        ///< aa|abcd|dd
    Constant,
};

struct FilterAxis {
    std::int64_t inputs = 1;
    std::int64_t outputs = 1;
    std::int64_t taps = 1;
    std::int64_t anchor = 0;

    /// Where an output's tap reads, or -1 for the constant.
    KEEL_HOST_DEVICE std::int64_t sourceOf(std::int64_t output, std::int64_t tap, FilterBorder border) const {
        const std::int64_t place = output + tap - anchor;
        if (place >= 0 && place < inputs) return place;
        if (border == FilterBorder::Constant) return -1;
        if (border == FilterBorder::Clamp || inputs == 1) return place < 0 ? 0 : inputs - 1;
        const std::int64_t turn = border == FilterBorder::Reflect101 ? 2 * inputs - 2 : 2 * inputs - 1;
        const std::int64_t period = border == FilterBorder::Wrap ? inputs : turn + (turn & 1);
        const std::int64_t phase = (place % period + period) % period;
        return phase < inputs ? phase : turn - phase;
    }
};

/// Correlates each channel of a few DHWC volumes with one filter, in fp32 and in the order of its taps. An image has a
/// depth of one. On a GPU it is a job, whose item is an element of the output.
struct FilteredVolume {
    static constexpr int itemsPerThread = 2;

    const void* from;
    void* to;
    DType fromType;
    DType toType;
    FilterBorder border;
    const float* weights;
    const void* fill;  ///< One element, or null for zero.
    std::int64_t items;
    std::int64_t channels;
    FilterAxis depth;
    FilterAxis height;
    FilterAxis width;

    /// Unlike other operators' results, halves round to even.
    template <class T>
    KEEL_HOST_DEVICE static T resultOf(float sum) {
        return convertElement<T>(std::is_integral_v<T> ? rintf(sum) : sum);
    }

    KEEL_HOST_DEVICE float filling() const { return fill != nullptr ? loadAs<float>(fromType, fill, 0) : 0; }

    /// Calls body(index of an input row or -1, its weights) for each row of the filter over this row of the output.
    template <class Body>
    KEEL_HOST_DEVICE void forRowsUnder(std::int64_t row, const Body& body) const {
        const std::int64_t plane = row / height.outputs;
        const std::int64_t volume = plane / depth.outputs;
        for (std::int64_t layer = 0; layer < depth.taps; ++layer) {
            const std::int64_t z = depth.sourceOf(plane - volume * depth.outputs, layer, border);
            for (std::int64_t tap = 0; tap < height.taps; ++tap) {
                const std::int64_t y = height.sourceOf(row - plane * height.outputs, tap, border);
                body(z < 0 || y < 0 ? -1 : (volume * depth.inputs + z) * height.inputs + y,
                     weights + (layer * height.taps + tap) * width.taps);
            }
        }
    }

    KEEL_HOST_DEVICE void operator()(std::int64_t item) const {
        const std::int64_t pixel = item / channels;
        const std::int64_t row = pixel / width.outputs;
        const float outside = filling();
        float sum = 0;
        forRowsUnder(row, [&](std::int64_t source, const float* rowWeights) {
            for (std::int64_t tap = 0; tap < width.taps; ++tap) {
                const std::int64_t x = width.sourceOf(pixel - row * width.outputs, tap, border);
                const std::int64_t index = (source * width.inputs + x - pixel) * channels + item;
                sum += roundedProduct(rowWeights[tap],
                                      source < 0 || x < 0 ? outside : loadAs<float>(fromType, from, index));
            }
        });
        withElementOf(toType, [&]<class T>(T) { static_cast<T*>(to)[item] = resultOf<T>(sum); });
    }
};

void launch(const KernelContext& context, const std::vector<FilteredVolume>& volumes);

}  // namespace keel::kernels
