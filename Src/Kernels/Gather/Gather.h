#pragma once

#include <cstdint>

#include "Compute/Arithmetic.h"
#include "Compute/Tensor.h"
#include "Kernels/Queues.h"

namespace keel::kernels {

/// Embedding lookup: y[row] = table[ids[row]] * scale + addend[row]. An id outside the table, as on a padding row,
/// reads as zeros.
struct GatherProblem {
    DType type = DType::F32;
    std::int64_t rows = 0;
    std::int64_t width = 0;
    std::int64_t tableRows = 0;
    const void* table = nullptr;
    const std::int32_t* ids = nullptr;
    const void* addend = nullptr;  ///< Or null.
    void* y = nullptr;
    float scale = 1;      ///< It is rounded to `type` first.
    bool isInt8 = false;  ///< Whether the table is a QuantizedMatrix of Int8, which only the CPU has.
};

/// im2col for patch embedding: each patch of each image becomes a row, with its elements in the order of a
/// convolution's weight.
struct PatchProblem {
    DType type = DType::F32;
    std::int64_t images = 0;
    std::int64_t channels = 0;
    std::int64_t height = 0;
    std::int64_t width = 0;
    std::int64_t patchHeight = 0;
    std::int64_t patchWidth = 0;
    const void* x = nullptr;  ///< [images, channels, height, width]
    void* y = nullptr;

    KEEL_HOST_DEVICE std::int64_t patches() const { return images * (height / patchHeight) * (width / patchWidth); }
    /// The result is a series of lines, each one patch wide.
    KEEL_HOST_DEVICE std::int64_t lines() const { return patches() * channels * patchHeight; }
    KEEL_HOST_DEVICE std::int64_t sourceOf(std::int64_t line) const {
        const auto take = [&line](std::int64_t extent) {
            const std::int64_t index = line % extent;
            line /= extent;
            return index;
        };
        const std::int64_t rowInPatch = take(patchHeight);
        const std::int64_t channel = take(channels);
        const std::int64_t left = take(width / patchWidth) * patchWidth;
        const std::int64_t top = take(height / patchHeight) * patchHeight;
        return ((line * channels + channel) * height + top + rowInPatch) * width + left;
    }
};

void launch(const CudaQueue& queue, const PatchProblem& problem);
void launch(ThreadPool& threads, const PatchProblem& problem);
void launch(const CudaQueue& queue, const GatherProblem& problem);
void launch(ThreadPool& threads, const GatherProblem& problem);

}  // namespace keel::kernels
