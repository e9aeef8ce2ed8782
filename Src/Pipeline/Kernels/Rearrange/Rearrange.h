#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <vector>

#include "Compute/Arithmetic.h"
#include "Compute/KernelContext.h"
#include "Kernels/Queues.h"
#include "Pipeline/Kernels/Rearrange/Window.h"

namespace keel::kernels {

struct alignas(16) Channel {
    float mean = 0;
    float scale = 1;
    std::uint64_t fill = 0;  ///< The bits of an output element, which stands wherever a window overhangs.

    /// A difference and then a product, which no compiler can fuse.
    KEEL_HOST_DEVICE float normalized(float value) const { return (value - mean) * scale; }
};

/// What happens to an element before it is converted.
enum class Treatment : std::uint8_t {
    None,
    Normalize,  ///< In fp32, with its channel's mean and scale.
    Clamp,      ///< Towards zero: it loses its fraction for an integer, and stays finite for fp16 and fp32.
};

struct ElementRule {
    DType from = DType::F32;
    DType to = DType::F32;
    Treatment treatment = Treatment::None;

    bool keepsBits() const noexcept { return from == to && treatment == Treatment::None; }

    KEEL_HOST_DEVICE double clamped(double value) const {
        if (to == DType::F64 || to == DType::BF16) return value;
        if (to != DType::F32 && to != DType::F16) return std::trunc(value);
        const double largest = to == DType::F32 ? FLT_MAX : 65504;
        return value > largest ? largest : value < -largest ? -largest : value;
    }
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
