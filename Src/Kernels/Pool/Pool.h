#pragma once

#include <cmath>
#include <cstdint>

#include "Compute/Arithmetic.h"
#include "Compute/LayerOptions.h"
#include "Compute/Tensor.h"
#include "Kernels/Queues.h"

namespace keel::kernels {

inline constexpr int maxPoolings = 6;

/// Each sequence's rows become one, for each of several poolings. An empty sequence gives zeros.
struct PoolProblem {
    DType type = DType::F32;
    DType outputType = DType::F32;  ///< `type` or F32.
    std::int64_t rows = 0;
    int sequences = 0;
    std::int64_t width = 0;
    int poolingCount = 0;
    Pooling poolings[maxPoolings]{};
    bool unitLength = false;
    const void* x = nullptr;
    const std::int32_t* offsets = nullptr;  ///< [sequences + 1]
    void* y = nullptr;                      ///< [sequences, poolingCount, width]
    const std::int32_t* skipped = nullptr;  ///< [sequences], or null: how many of each one's first rows are left out.

    /// Bounded by the rows, so that a bad offset causes no access out of bounds.
    KEEL_HOST_DEVICE std::int32_t offsetOf(std::int64_t sequence) const {
        const std::int32_t offset = offsets[sequence];
        return offset < 0 ? 0 : offset < rows ? offset : static_cast<std::int32_t>(rows);
    }
    /// The first row that is pooled, which is no further than the sequence's end.
    KEEL_HOST_DEVICE std::int32_t firstOf(std::int64_t sequence) const {
        const std::int32_t start = offsetOf(sequence);
        const std::int32_t length = offsetOf(sequence + 1) - start;
        if (skipped == nullptr || skipped[sequence] < 0 || length < 0) return start;
        return start + (skipped[sequence] < length ? skipped[sequence] : length);
    }
};

/// A pooling of one sequence: the largest, or a weighted sum, of its rows from `begin` to `end`, times `scale`.
struct PoolRule {
    PoolRule() = default;
    /// The sequence runs from `start` to `last`, and is pooled from `first` on.
    KEEL_HOST_DEVICE PoolRule(Pooling pooling, std::int32_t start, std::int32_t first, std::int32_t last)
        : origin(start),
          begin(pooling == Pooling::Last && first < last ? last - 1 : first),
          end(pooling == Pooling::First && first < last ? first + 1 : last),
          takesLargest(pooling == Pooling::Max && first < last),
          weighsByPlace(pooling == Pooling::WeightedMean) {
        const auto length = static_cast<float>(first < last ? last - first : 1);
        if (pooling == Pooling::Mean) scale = 1 / length;
        if (pooling == Pooling::RootMean) scale = 1 / std::sqrt(length);
        if (pooling == Pooling::WeightedMean)
            scale = 2 / (length * (length + 1 + 2 * static_cast<float>(first - start)));
    }

    KEEL_HOST_DEVICE float identity() const { return takesLargest ? -INFINITY : 0; }
    KEEL_HOST_DEVICE float weightOf(std::int64_t row) const {
        return weighsByPlace ? static_cast<float>(row - origin + 1) : 1;
    }
    /// The slope of a sum in one row's element.
    KEEL_HOST_DEVICE float slopeOf(std::int64_t row) const {
        return row >= begin && row < end ? scale * weightOf(row) : 0;
    }
    /// NaN wins, so that an overflow is not hidden.
    KEEL_HOST_DEVICE float combine(float a, float b) const {
        if (!takesLargest) return a + b;
        return a > b || std::isnan(a) ? a : b;
    }

    std::int32_t origin = 0;
    std::int32_t begin = 0;
    std::int32_t end = 0;
    bool takesLargest = false;
    bool weighsByPlace = false;
    float scale = 1;
};

inline constexpr float shortestLength = 1e-12F;

/// The factor that L2-normalizes a vector with this sum of squares. Zeros stay zeros.
KEEL_HOST_DEVICE inline float unitScale(float squares) {
    return 1 / std::fmax(std::sqrt(squares), shortestLength);
}

/// The gradient of a pooling without `unitLength`. It writes only the rows that were pooled. Of equal maxima, the first
/// takes the gradient.
struct PoolGradientProblem {
    PoolProblem forward;       ///< It needs x only for a maximum, and never y.
    const void* dy = nullptr;  ///< Of `outputType`.
    void* dx = nullptr;
};

void launch(const CudaQueue& queue, const PoolProblem& problem);
void launch(ThreadPool& threads, const PoolProblem& problem);
void launch(const CudaQueue& queue, const PoolGradientProblem& problem);
void launch(ThreadPool& threads, const PoolGradientProblem& problem);

}  // namespace keel::kernels
