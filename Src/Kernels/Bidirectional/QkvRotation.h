#pragma once

#include <cstdint>

#include "Compute/Arithmetic.h"
#include "Compute/Tensor.h"
#include "Kernels/Attention/Heads.h"
#include "Kernels/Queues.h"

namespace keel::kernels {

/// Readies grouped heads for attention with no cache. It normalizes them, rotates each query and key, and may repeat
/// each key and value for every query head of its group.
struct QkvRotationProblem {
    DType type = DType::F32;
    std::int64_t rows = 0;
    int heads = 0;
    int kvHeads = 0;
    int headSize = 0;           ///< Even, and up to maxHeadSize.
    int copies = 1;             ///< Of each key and value.
    const void* qkv = nullptr;  ///< [rows, heads + 2 * kvHeads, headSize]
    const std::int32_t* positions = nullptr;
    HeadRotation rotation;
    /// [sequences + 1], or null. A sequence with more rows than the rotation's original context is long.
    const std::int32_t* offsets = nullptr;
    int sequences = 0;
    HeadNorm queryNorm;
    HeadNorm keyNorm;
    HeadNorm valueNorm;  ///< With no `gain`.
    void* y = nullptr;   ///< [rows, heads + 2 * copies * kvHeads, headSize]

    KEEL_HOST_DEVICE bool isLong(std::int64_t row) const {
        if (offsets == nullptr) return false;
        int sequence = 0;
        for (int end = sequences; end - sequence > 1;) {
            const int middle = sequence + (end - sequence) / 2;
            (offsets[middle] <= row ? sequence : end) = middle;
        }
        return std::int64_t{offsets[sequence + 1]} - offsets[sequence] > rotation.originalContext;
    }

    // A row's heads are counted through its queries, keys and values.

    KEEL_HOST_DEVICE int headsInRow() const { return heads + 2 * kvHeads; }
    KEEL_HOST_DEVICE bool isValue(int head) const { return head >= heads + kvHeads; }
    KEEL_HOST_DEVICE bool normalizes() const { return queryNorm.applies() || keyNorm.applies() || valueNorm.applies(); }
    KEEL_HOST_DEVICE HeadNorm normOf(int head) const {
        if (head >= headsInRow()) return {};
        return head < heads ? queryNorm : isValue(head) ? valueNorm : keyNorm;
    }
    KEEL_HOST_DEVICE int copiesOf(int head) const { return head < heads ? 1 : copies; }
    KEEL_HOST_DEVICE std::int64_t headsInY() const { return heads + std::int64_t{2} * copies * kvHeads; }
    KEEL_HOST_DEVICE std::int64_t qkvIndex(std::int64_t row, int head) const {
        return (row * headsInRow() + head) * headSize;
    }
    /// Of the head's first copy, which the others follow.
    KEEL_HOST_DEVICE std::int64_t yIndex(std::int64_t row, int head) const {
        return (row * headsInY() + (head < heads ? head : heads + (head - heads) * copies)) * headSize;
    }
};

/// Its gradient. A head whose dy is all zeros gives zeros, whatever qkv holds there, as it may in a padding row.
struct QkvRotationGradientProblem {
    QkvRotationProblem forward;  ///< It needs no y, and its qkv only with a norm.
    const void* dy = nullptr;
    void* dqkv = nullptr;
    int gainShares = 0;           ///< Zero if no gain needs a gradient.
    float* dQueryGain = nullptr;  ///< [gainShares, headSize], for the caller to add up.
    float* dKeyGain = nullptr;
    float* scales = nullptr;  ///< Scratch for CUDA, if there are shares: [rows, heads + kvHeads].

    KEEL_HOST_DEVICE std::int64_t scaleIndex(std::int64_t row, int head) const {
        return row * (forward.heads + forward.kvHeads) + head;
    }
};

void launch(const CudaQueue& queue, const QkvRotationProblem& problem);
void launch(ThreadPool& threads, const QkvRotationProblem& problem);
void launch(const CudaQueue& queue, const QkvRotationGradientProblem& problem);
void launch(ThreadPool& threads, const QkvRotationGradientProblem& problem);

}  // namespace keel::kernels
