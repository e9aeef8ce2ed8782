#pragma once

#include <cstdint>
#include <vector>

#include "Compute/Arithmetic.h"
#include "Compute/KernelContext.h"
#include "Kernels/Queues.h"
#include "Kernels/Rearrange/Window.h"

namespace keel::kernels {

struct alignas(16) Channel {
    float mean = 0;
    float scale = 1;
    std::uint64_t fill = 0;  ///< The bits of an output element, which stands wherever a window overhangs.

    /// A difference and then a product, which no compiler can fuse.
    KEEL_HOST_DEVICE float normalized(float value) const { return (value - mean) * scale; }
};

struct ElementRule {
    DType from = DType::F32;
    DType to = DType::F32;
    bool normalizes = false;  ///< Whether elements go through fp32 and their channel's mean and scale.

    bool keepsBits() const noexcept { return from == to && !normalizes; }
};

/// Writes out each window, with its elements converted as convertElement does. Both devices give the same bits, except
/// in which NaN they give.
struct RearrangeProblem {
    ElementRule rule;
    std::vector<Window> windows;
    std::vector<Channel> channels{Channel{}};
};

void launch(const CudaQueue& queue, Scratchpad& scratchpad, const RearrangeProblem& problem);
void launch(ThreadPool& threads, const RearrangeProblem& problem);

}  // namespace keel::kernels
