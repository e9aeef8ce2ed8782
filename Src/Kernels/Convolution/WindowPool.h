#pragma once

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

void launch(const CudaQueue& queue, const WindowPoolProblem& problem);
void launch(ThreadPool& threads, const WindowPoolProblem& problem);

}  // namespace keel::kernels
