#pragma once

#include <cstdint>

#include "Compute/Arithmetic.h"

// Where a window lies in its images. Convolution and pooling share it, on both devices.
namespace keel::kernels {

/// The most places in all, and the most elements in one padded image. So both are counted in 32 bits.
inline constexpr std::int64_t windowLimit = 1 << 30;

struct WindowAxis {
    int inputs = 1;
    int outputs = 1;
    int size = 1;
    int stride = 1;
    int padding = 0;
    int dilation = 1;

    KEEL_HOST_DEVICE bool holds(int input) const {
        return static_cast<unsigned>(input) < static_cast<unsigned>(inputs);
    }
};

/// A signal is an image of one row. A place is one position of the window, and so one pixel of the result.
struct SlidingWindow {
    /// The first element of the window at one place, which may be in the padding.
    struct Corner {
        std::int64_t index;
        int row;
        int column;
    };

    /// An element of the window, counted from its corner.
    struct Tap {
        int index;
        int row;
        int column;
    };

    struct Pixel {
        int image;
        int row;
        int column;
    };

    /// As a row, it makes a corner or a tap reach nothing.
    static constexpr int nowhere = -windowLimit;

    int images = 0;
    int channels = 0;
    WindowAxis down;
    WindowAxis across;
    bool channelsFirst = false;

    KEEL_HOST_DEVICE int places() const { return images * down.outputs * across.outputs; }
    KEEL_HOST_DEVICE std::int64_t pixels() const { return std::int64_t{images} * down.inputs * across.inputs; }
    KEEL_HOST_DEVICE std::int64_t elements() const { return pixels() * channels; }
    KEEL_HOST_DEVICE int pixelStride() const { return channelsFirst ? 1 : channels; }
    KEEL_HOST_DEVICE int channelStride() const { return channelsFirst ? down.inputs * across.inputs : 1; }

    KEEL_HOST_DEVICE Pixel pixelAt(unsigned number) const {
        const unsigned line = number / across.inputs;
        return {static_cast<int>(line / down.inputs), static_cast<int>(line % down.inputs),
                static_cast<int>(number % across.inputs)};
    }

    /// That of its first channel.
    KEEL_HOST_DEVICE std::int64_t indexOf(const Pixel& pixel) const {
        const int imageElements = down.inputs * across.inputs * channels;
        const int inImage = (pixel.row * across.inputs + pixel.column) * pixelStride();
        return std::int64_t{pixel.image} * imageElements + inImage;
    }

    /// A place past the last reaches nothing.
    KEEL_HOST_DEVICE Corner cornerAt(unsigned place) const {
        const unsigned line = place / across.outputs;
        const auto image = static_cast<int>(line / down.outputs);
        const int row = (static_cast<int>(line) - image * down.outputs) * down.stride - down.padding;
        const int column = static_cast<int>(place - line * across.outputs) * across.stride - across.padding;
        const int imageElements = down.inputs * across.inputs * channels;
        const int inImage = (row * across.inputs + column) * pixelStride();
        return {std::int64_t{image} * imageElements + inImage, image < images ? row : nowhere, column};
    }

    KEEL_HOST_DEVICE Tap tapAt(int row, int column, int channel) const {
        row *= down.dilation;
        column *= across.dilation;
        return {(row * across.inputs + column) * pixelStride() + channel * channelStride(), row, column};
    }

    /// Whether the element is in the image, at the sum of the two indices. Otherwise it is padding.
    KEEL_HOST_DEVICE bool reaches(const Corner& corner, const Tap& tap) const {
        return down.holds(corner.row + tap.row) && across.holds(corner.column + tap.column);
    }
};

}  // namespace keel::kernels
