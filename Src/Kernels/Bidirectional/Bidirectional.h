#pragma once

#include <cstdint>

#include "Compute/Arithmetic.h"
#include "Compute/Tensor.h"
#include "Kernels/Attention/Attention.h"
#include "Kernels/Queues.h"

namespace keel::kernels {

inline constexpr int maxBiasReach = 1024;

/// Attention over packed sequences: a row attends to all the rows of its sequence, or to those within its reach. Work
/// is cut from each sequence's own start, so a sequence gives the same bits wherever it lies, and whatever its
/// neighbours hold.
struct BidirectionalProblem {
    DType type = DType::F32;
    std::int64_t rows = 0;  ///< They fit int32, as does the width of qkv.
    int sequences = 0;
    int heads = 0;
    int kvHeads = 0;   ///< Fewer than the heads only if attention is causal.
    int headSize = 0;  ///< Up to maxHeadSize.
    float scale = 1;
    const void* qkv = nullptr;  ///< [rows, heads + 2 * kvHeads, headSize]
    /// [sequences + 1], rising from zero: sequence s owns rows offsets[s] to offsets[s + 1]. Rows past the last are
    /// padding, which is not read and gives zeros.
    const std::int32_t* offsets = nullptr;
    void* y = nullptr;  ///< [rows, heads, headSize]
    /// [heads, rows], or null: the base-two logarithm of each softmax's denominator. Padding rows are not written.
    float* logSumExp = nullptr;

    // A key's distance is its row less the query's.

    std::int32_t keysBefore = INT32_MAX;
    std::int32_t keysAfter = INT32_MAX;
    int biasReach = 0;                   ///< Up to maxBiasReach. Greater distances count as this.
    const void* distanceBias = nullptr;  ///< [2 * biasReach + 1, heads], or null. It is added to the scaled scores.

    // Only for causal attention with no bias, and as AttentionProblem has them.

    float tanhScale = 0;
    const void* sinks = nullptr;

    enum Part : std::uint8_t { Query, Key, Value };

    KEEL_HOST_DEVICE bool dependsOnDistance() const {
        return keysBefore != INT32_MAX || keysAfter != INT32_MAX || distanceBias != nullptr;
    }
    KEEL_HOST_DEVICE bool reaches(int distance) const { return distance >= -keysBefore && distance <= keysAfter; }
    KEEL_HOST_DEVICE int biasRow(int distance) const {
        return biasReach + (distance < -biasReach ? -biasReach : distance > biasReach ? biasReach : distance);
    }

    KEEL_HOST_DEVICE int yWidth() const { return heads * headSize; }
    KEEL_HOST_DEVICE int qkvWidth() const { return (heads + 2 * kvHeads) * headSize; }
    KEEL_HOST_DEVICE int group() const { return heads / kvHeads; }
    KEEL_HOST_DEVICE std::int64_t yIndex(std::int64_t row, int head) const {
        return row * yWidth() + std::int64_t{head} * headSize;
    }
    /// Of a query head, or of the key or the value that serves it.
    KEEL_HOST_DEVICE int columnOf(Part part, int head) const {
        return (part == Query ? head : heads + (part - Key) * kvHeads + head / group()) * headSize;
    }
    KEEL_HOST_DEVICE std::int64_t qkvIndex(std::int64_t row, Part part, int head) const {
        return row * qkvWidth() + columnOf(part, head);
    }
    KEEL_HOST_DEVICE std::int64_t statisticIndex(std::int64_t row, int head) const { return head * rows + row; }
};

void launch(const CudaQueue& queue, const BidirectionalProblem& problem);
void launch(ThreadPool& threads, const BidirectionalProblem& problem);

}  // namespace keel::kernels
