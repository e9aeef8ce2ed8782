#pragma once

#include <algorithm>

#include "Compute/Arithmetic.h"

namespace keel::kernels {

/// A rectangle of an image's pixels.
struct Region {
    int top = 0;
    int left = 0;
    int height = 0;
    int width = 0;

    KEEL_HOST_DEVICE int bottom() const { return top + height; }
    KEEL_HOST_DEVICE int right() const { return left + width; }

    /// With a margin on each side, as far as an image of this size goes.
    Region widened(int down, int across, int imageHeight, int imageWidth) const {
        const int firstRow = std::max(top - down, 0);
        const int firstColumn = std::max(left - across, 0);
        return {firstRow, firstColumn, std::min(bottom() + down, imageHeight) - firstRow,
                std::min(right() + across, imageWidth) - firstColumn};
    }
};

}  // namespace keel::kernels
