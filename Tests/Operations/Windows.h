/// Convolution and pooling in float64. Include it after every standard header.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "Operations/Reference.h"

import Keel.Test;

namespace keel::test {

using reference::Matrix;

/// A signal has no height.
struct Images {
    int count = 1;
    std::optional<int> height;
    int width = 1;
    int channels = 1;

    std::int64_t pixels() const { return std::int64_t{height.value_or(1)} * width; }
    TensorShape shape(bool channelsFirst = false) const {
        std::vector<std::int64_t> extents{count, width};
        if (height) extents.insert(extents.begin() + 1, *height);
        extents.insert(channelsFirst ? extents.begin() + 1 : extents.end(), channels);
        return TensorShape{extents};
    }
};

/// For each place of a window, the pixel under each of its elements, or nothing in the padding.
using Windows = std::vector<std::vector<std::optional<std::int64_t>>>;

inline Windows windowsOf(const Images& in, const ConvolutionOptions& window) {
    const auto along = [&](int side, int Sides::* axis) {
        std::vector<std::vector<int>> places;
        for (int first = -(window.padding.*axis);; first += window.stride.*axis) {
            std::vector<int> covered(window.size.*axis);
            for (int i = 0; i < window.size.*axis; ++i) covered[i] = first + i * window.dilation.*axis;
            if (covered.back() >= side + window.padding.*axis) return places;
            places.push_back(covered);
        }
    };
    const auto down = in.height ? along(*in.height, &Sides::height) : std::vector<std::vector<int>>{{0}};
    Windows windows;
    for (int image = 0; image < in.count; ++image) {
        for (const std::vector<int>& rows : down) {
            for (const std::vector<int>& columns : along(in.width, &Sides::width)) {
                auto& pixels = windows.emplace_back();
                for (const std::int64_t row : rows) {
                    for (const int column : columns) {
                        const bool isInside =
                            row >= 0 && row < in.height.value_or(1) && column >= 0 && column < in.width;
                        pixels.push_back(isInside ? std::optional{image * in.pixels() + row * in.width + column}
                                                  : std::nullopt);
                    }
                }
            }
        }
    }
    return windows;
}

/// x has a row for each pixel, and each row of the weight is [channels of a group, elements of a window].
inline Matrix convolved(const Matrix& x, const Windows& windows, const Matrix& weight, int groups) {
    const std::int64_t channels = x.width / groups;
    return reference::tabulate(std::ssize(windows), weight.rows, [&](std::int64_t place, std::int64_t feature) {
        const std::int64_t elements = std::ssize(windows[place]);
        double sum = 0;
        for (std::int64_t i = 0; i < elements; ++i) {
            const std::optional<std::int64_t> pixel = windows[place][i];
            if (!pixel) continue;
            const double* const values = &x.values[*pixel * x.width + feature / (weight.rows / groups) * channels];
            const double* const weights = &weight.values[feature * weight.width + i];
            for (std::int64_t channel = 0; channel < channels; ++channel)
                sum += values[channel] * weights[channel * elements];
        }
        return sum;
    });
}

inline Windows windowsOf(const Images& in, const WindowOptions& pool) {
    return windowsOf(
        in, ConvolutionOptions{.size = pool.size, .stride = pool.stride.value_or(pool.size), .padding = pool.padding});
}

inline Matrix pooled(const Matrix& x, const Windows& windows, Pooling pooling) {
    return reference::tabulate(std::ssize(windows), x.width, [&](std::int64_t place, std::int64_t channel) {
        double largest = -std::numeric_limits<double>::infinity();
        double sum = 0;
        for (const std::optional<std::int64_t>& pixel : windows[place]) {
            if (!pixel) continue;
            largest = std::max(largest, x(*pixel, channel));
            sum += x(*pixel, channel);
        }
        return pooling == Pooling::Max ? largest : sum / static_cast<double>(windows[place].size());
    });
}

}  // namespace keel::test
