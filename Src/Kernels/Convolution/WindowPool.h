#pragma once

#include <cstdint>

#include "Compute/Tensor.h"
#include "Kernels/Convolution/SlidingWindow.h"
#include "Kernels/Queues.h"

namespace keel::kernels {

/// For each channel, the largest value in the window or its mean. Padding counts only in the mean, as zeros. NaN is
/// above all.
struct WindowPoolProblem {
    DType type = DType::F32;
    SlidingWindow window;  ///< With channels last.
    bool averages = false;
    const void* x = nullptr;
    void* y = nullptr;  ///< [places, channels]

    KEEL_HOST_DEVICE float scale() const {
        return averages ? 1 / static_cast<float>(window.down.size * window.across.size) : 1;
    }
};

/// Each pixel gathers from the windows that cover it. A maximum's gradient goes to the first of the window's largest
/// values, or to its last NaN, as in PyTorch.
struct WindowPoolGradientProblem {
    WindowPoolProblem forward;        ///< Its sizes, and for a maximum x.
    std::int32_t* winners = nullptr;  ///< Scratch for a maximum: [places, channels] of taps, counted along the rows.
    const void* dy = nullptr;
    void* dx = nullptr;

    /// Calls visit(index, tap) for each window over the pixel, with the index of that place's first channel.
    template <class Visit>
    KEEL_HOST_DEVICE void forWindowsOver(const SlidingWindow::Pixel& pixel, const Visit& visit) const {
        const WindowAxis& down = forward.window.down;
        const WindowAxis& across = forward.window.across;
        const int y = pixel.row + down.padding;
        const int x = pixel.column + across.padding;
        for (int row = lastOver(down, y); row >= 0 && y - row * down.stride < down.size; --row) {
            const std::int64_t line = std::int64_t{pixel.image * down.outputs + row} * across.outputs;
            for (int column = lastOver(across, x); column >= 0 && x - column * across.stride < across.size; --column) {
                visit((line + column) * forward.window.channels,
                      (y - row * down.stride) * across.size + x - column * across.stride);
            }
        }
    }

    /// The last window that starts no later than this input, which is counted from the start of the padding.
    KEEL_HOST_DEVICE static int lastOver(const WindowAxis& axis, int input) {
        return input / axis.stride < axis.outputs ? input / axis.stride : axis.outputs - 1;
    }
};

void launch(const CudaQueue& queue, const WindowPoolProblem& problem);
void launch(ThreadPool& threads, const WindowPoolProblem& problem);
void launch(const CudaQueue& queue, const WindowPoolGradientProblem& problem);
void launch(ThreadPool& threads, const WindowPoolGradientProblem& problem);

}  // namespace keel::kernels
