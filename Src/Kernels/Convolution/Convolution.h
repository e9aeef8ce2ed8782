#pragma once

#include <cstdint>

#include "Compute/LayerOptions.h"
#include "Compute/Tensor.h"
#include "Kernels/Convolution/SlidingWindow.h"
#include "Kernels/Queues.h"

namespace keel::kernels {

/// These cost a kernel next to nothing, and their gradient follows from their result.
KEEL_HOST_DEVICE constexpr bool isReluOrNone(Activation activation) {
    return activation == Activation::Relu || activation == Activation::None;
}

/// y = activation(x convolved with the filters + bias + residual), accumulated in fp32.
///
/// For each group it is a matrix product, of the window's elements at each place with the filters.
struct ConvolutionProblem {
    DType type = DType::F32;  ///< Of all but the bias.
    SlidingWindow window;
    int groups = 1;
    int groupChannels = 0;
    int groupFeatures = 0;
    Activation activation = Activation::None;
    const void* x = nullptr;
    /// [features, filterStride]. Each is [rows, columns, groupChannels], and then zeros.
    const void* filters = nullptr;
    const float* bias = nullptr;     ///< [features], or null
    const void* residual = nullptr;  ///< [places, features], or null
    void* y = nullptr;               ///< [places, features]

    KEEL_HOST_DEVICE int features() const { return groups * groupFeatures; }
    /// The terms in one sum.
    KEEL_HOST_DEVICE int depth() const { return window.down.size * window.across.size * groupChannels; }
    /// So that every filter starts on 16 bytes.
    KEEL_HOST_DEVICE int filterStride() const { return roundUp(depth(), 8); }

    /// Whether each channel is a group of its own, beside its neighbours in x as in y.
    bool isDepthwise() const { return groupChannels == 1 && groupFeatures == 1 && !window.channelsFirst; }

    /// What a group's filters multiply with their element k. One past the depth reaches nothing.
    KEEL_HOST_DEVICE SlidingWindow::Tap tapOf(int group, unsigned k) const {
        const unsigned pixel = k / groupChannels;
        const auto row = static_cast<int>(pixel / window.across.size);
        if (row >= window.down.size) return {0, SlidingWindow::nowhere, 0};
        return window.tapAt(row, static_cast<int>(pixel) - row * window.across.size,
                            group * groupChannels + static_cast<int>(k - pixel * groupChannels));
    }
};

void launch(const CudaQueue& queue, const ConvolutionProblem& problem);
void launch(ThreadPool& threads, const ConvolutionProblem& problem);

}  // namespace keel::kernels
