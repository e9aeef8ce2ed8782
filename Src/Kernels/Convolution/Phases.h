#pragma once

#include <cstdint>
#include <numeric>

#include "Kernels/Convolution/Arrange.h"
#include "Kernels/Queues.h"

// The gradient of a convolution's input is a convolution of its result's gradient, with the filters flipped and
// transposed. Under a stride, only some taps reach each pixel. The pixels that share their taps are a phase, and each
// phase is a convolution of its own with no stride, so nothing is multiplied by an inserted zero.
namespace keel::kernels {

/// A phase is named by its first tap.
class AxisPhases {
public:
    static constexpr int none = -1;

    explicit AxisPhases(const WindowAxis& axis)
        : axis_(axis), tapStep_(axis.stride / std::gcd(axis.stride, axis.dilation)) {}

    KEEL_HOST_DEVICE int count() const { return axis_.size < tapStep_ ? axis_.size : tapStep_; }
    /// The inputs in each phase, of which the last may be past the end.
    KEEL_HOST_DEVICE int length() const { return (axis_.inputs - 1) / axis_.stride + 1; }

    KEEL_HOST_DEVICE int phaseOf(int input) const {
        for (int tap = 0; tap < count(); ++tap) {
            if ((input + axis_.padding - tap * axis_.dilation) % axis_.stride == 0) return tap;
        }
        return none;
    }

    int tapStep() const { return tapStep_; }
    int taps(int phase) const { return (axis_.size - 1 - phase) / tapStep_ + 1; }
    int lastTap(int phase) const { return phase + (taps(phase) - 1) * tapStep_; }

    /// Its padding may be negative, and need not be the same at the far end.
    WindowAxis axisOf(int phase) const {
        const int firstInput = lastTap(phase) * axis_.dilation - axis_.padding;  // That of the first output.
        return {.inputs = axis_.outputs,
                .outputs = length(),
                .size = taps(phase),
                .padding = firstInput / axis_.stride - (firstInput % axis_.stride < 0 ? 1 : 0),
                .dilation = axis_.dilation / (axis_.stride / tapStep_)};
    }

private:
    WindowAxis axis_;
    int tapStep_;
};

struct Phases {
    SlidingWindow window;
    AxisPhases down{window.down};
    AxisPhases across{window.across};

    int count() const { return down.count() * across.count(); }
    /// Of one phase: [images, down.length(), across.length(), channels].
    KEEL_HOST_DEVICE std::int64_t elements() const {
        return std::int64_t{window.images} * down.length() * across.length() * window.channels;
    }

    /// The sizes of a phase's convolution, and where its filters lie among those of the forward one.
    ArrangeProblem filtersOf(int phase, const ConvolutionProblem& forward, const FilterLayout& layout) const {
        const int row = phase / across.count();
        const int column = phase % across.count();
        return {{.type = forward.type,
                 .window = {window.images, forward.features(), down.axisOf(row), across.axisOf(column)},
                 .groups = forward.groups,
                 .groupChannels = forward.groupFeatures,
                 .groupFeatures = forward.groupChannels},
                {.origin = layout.origin + down.lastTap(row) * layout.row + across.lastTap(column) * layout.column,
                 .group = layout.group,
                 .feature = layout.channel,
                 .channel = layout.feature,
                 .row = -down.tapStep() * layout.row,
                 .column = -across.tapStep() * layout.column}};
    }

    /// Where a pixel's first channel lies among all the phases. It is negative if no window reaches the pixel.
    KEEL_HOST_DEVICE std::int64_t indexOf(const SlidingWindow::Pixel& pixel) const {
        const int row = down.phaseOf(pixel.row);
        const int column = across.phaseOf(pixel.column);
        if (row == AxisPhases::none || column == AxisPhases::none) return -1;
        const int line = pixel.image * down.length() + pixel.row / window.down.stride;
        const std::int64_t place = line * across.length() + pixel.column / window.across.stride;
        return (row * across.count() + column) * elements() + place * window.channels;
    }
};

/// Puts the phases' pixels in their places in the images, whose channels may be first.
struct InterleaveProblem {
    DType type = DType::F32;
    Phases phases;
    const void* parts = nullptr;   ///< [phases.count(), phases.elements()]
    const void* addend = nullptr;  ///< Like y, or null.
    void* y = nullptr;
};

void launch(const CudaQueue& queue, const InterleaveProblem& problem);
void launch(ThreadPool& threads, const InterleaveProblem& problem);

}  // namespace keel::kernels
