#pragma once

#include <cstdint>
#include <span>

#include "Compute/KernelContext.h"
#include "Compute/Tensor.h"
#include "Kernels/Queues.h"

// Affine warps of images and volumes whose channels come last. Axes are x, y and then z, and the centre of pixel n is
// at n + 0.5. Both devices give the bits of DALI's CPU.
namespace keel::kernels {

inline constexpr int largestWarpedExtent = 1 << 20;
inline constexpr std::int64_t mostWarpedElements = INT32_MAX;  ///< In a frame.

/// Row i gives coordinate i in the source from a place in the output. An image leaves z alone.
struct AffineMap {
    float linear[3][3]{{1, 0, 0}, {0, 1, 0}, {0, 0, 1}};
    float shift[3]{};
};

/// One frame, which has elements before and after.
struct Warping {
    const void* from = nullptr;
    void* to = nullptr;
    AffineMap map;
    int sourceExtents[3]{1, 1, 1};
    int extents[3]{1, 1, 1};
    int channels = 1;
    std::int64_t firstTask = 0;  ///< A launch sets it.
};

struct WarpRule {
    int rank = 2;
    // uint8, int16, int32 or fp32. If they differ, one is fp32.
    DType from = DType::U8;
    DType to = DType::U8;
    bool isLinear = true;  ///< Otherwise the nearest pixel is taken.
    /// Whether `fill` lies outside the source. Otherwise its edges go on.
    bool hasFill = false;
    float fill = 0;
};

void launch(const CudaQueue& queue, Scratchpad& scratchpad, const WarpRule& rule, std::span<Warping> frames);
void launch(ThreadPool& threads, const WarpRule& rule, std::span<Warping> frames);

}  // namespace keel::kernels
