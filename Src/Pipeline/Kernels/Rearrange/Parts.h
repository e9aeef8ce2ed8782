#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "Pipeline/Kernels/Rearrange/Rearrange.h"

namespace keel::kernels {

/// The window that feeds most networks: uint8 pixels of three colours, to fp32, fp16 or bf16. All results are finite in
/// fp32, so setting their last bit makes the hardware round ties to fp16 away from zero.
struct ImageWindow {
    static constexpr int colours = 3;
    static constexpr int narrowest = 16;

    const std::uint8_t* from;
    void* to;
    std::int64_t rowStride;
    int pixelStride;  ///< Negative in a mirror image.
    int height;
    int width;
    int depth;  ///< Three, or four with a channel of fill.
    bool isPlanar;
    std::array<Channel, colours + 1> channels;
};

/// A problem's windows, sorted by the kernel that suits them. None is empty.
struct Parts {
    std::vector<ImageWindow> images;
    std::vector<Window> pieces;  ///< Collapsed, and cut to at most `largestPiece` elements.

    Parts(const RearrangeProblem& problem, std::int64_t largestPiece);
};

void launch(const CudaQueue& queue, Scratchpad& scratchpad, DType to, std::span<const ImageWindow> images);
void launch(ThreadPool& threads, DType to, std::span<const ImageWindow> images);

}  // namespace keel::kernels
