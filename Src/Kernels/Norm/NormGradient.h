#pragma once

#include <algorithm>
#include <cstdint>

#include "Compute/Arithmetic.h"
#include "Compute/LayerOptions.h"
#include "Compute/Tensor.h"
#include "Kernels/Queues.h"

namespace keel::kernels {

/// It is fixed, so that the number of threads does not change a result.
inline constexpr int mostCpuNormParts = 64;

/// The gradients of y = normalize(x) * (gain + gainOffset) + bias, in one pass. It finds each row's mean and variance
/// again, so the forward pass saves nothing. The rows are dealt out to parts, and the gradients of the gain and the
/// bias are the sums of the parts' own.
struct NormGradientProblem {
    NormKind kind = NormKind::Rms;
    DType type = DType::F32;
    std::int64_t rows = 0;
    std::int64_t width = 0;
    float epsilon = 0;
    float gainOffset = 0;
    std::int64_t parts = 1;
    const void* x = nullptr;
    const void* gain = nullptr;  ///< [width]
    const void* dy = nullptr;
    const void* addend = nullptr;  ///< Added to dx, or null.
    void* dx = nullptr;            ///< Or null.
    float* gainParts = nullptr;    ///< [parts, width], or null
    float* biasParts = nullptr;    ///< [parts, width], or null

    std::int64_t partsFor(int most) const {
        constexpr std::int64_t fewestRows = 4;
        return std::clamp<std::int64_t>(rows / fewestRows, 1, most);
    }
};

/// With c = x - mean and g = dy * (gain + gainOffset), a row has dx = scale * g - slope * c - shift.
struct NormRowGradient {
    float scale;  ///< One over the deviation.
    float slope;
    float shift;

    /// From the row's means of g and of g * c.
    KEEL_HOST_DEVICE NormRowGradient(NormKind kind, float overDeviation, float gradient, float product)
        : scale(overDeviation),
          slope(product * scale * scale * scale),
          shift(kind == NormKind::Layer ? gradient * scale : 0) {}
};

void launch(const CudaQueue& queue, const NormGradientProblem& problem);
void launch(ThreadPool& threads, const NormGradientProblem& problem);

}  // namespace keel::kernels
