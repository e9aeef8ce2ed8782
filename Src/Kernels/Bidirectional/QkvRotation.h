#pragma once

#include <cstdint>

#include "Compute/Arithmetic.h"
#include "Compute/Tensor.h"
#include "Kernels/Attention/Attention.h"
#include "Kernels/Queues.h"

namespace keel::kernels {

/// Readies grouped heads for attention with no cache. It normalizes and rotates each query and key, and repeats each
/// key and value for every query head of its group.
struct QkvRotationProblem {
    DType type = DType::F32;
    std::int64_t rows = 0;
    int heads = 0;
    int kvHeads = 0;
    int headSize = 0;           ///< Even, and up to maxHeadSize.
    float magnitude = 1;        ///< Of the sines and cosines.
    const void* qkv = nullptr;  ///< [rows, heads + 2 * kvHeads, headSize]
    const std::int32_t* positions = nullptr;
    const std::uint64_t* frequencies = nullptr;  ///< [headSize / 2], or null for no rotation.
    HeadNorm queryNorm;
    HeadNorm keyNorm;
    void* y = nullptr;  ///< [rows, 3, heads, headSize]

    // A row's heads are counted through its queries, keys and values.

    KEEL_HOST_DEVICE int headsInRow() const { return heads + 2 * kvHeads; }
    KEEL_HOST_DEVICE bool isValue(int head) const { return head >= heads + kvHeads; }
    KEEL_HOST_DEVICE HeadNorm normOf(int head) const {
        return head < heads ? queryNorm : isValue(head) ? HeadNorm{} : keyNorm;
    }
    KEEL_HOST_DEVICE int copiesOf(int head) const { return head < heads ? 1 : heads / kvHeads; }
    KEEL_HOST_DEVICE std::int64_t qkvIndex(std::int64_t row, int head) const {
        return (row * headsInRow() + head) * headSize;
    }
    /// Of the head's first copy, which the others follow.
    KEEL_HOST_DEVICE std::int64_t yIndex(std::int64_t row, int head) const {
        return (row * 3 * heads + (head < heads ? head : heads + (head - heads) * copiesOf(head))) * headSize;
    }
};

void launch(const CudaQueue& queue, const QkvRotationProblem& problem);
void launch(ThreadPool& threads, const QkvRotationProblem& problem);

}  // namespace keel::kernels
