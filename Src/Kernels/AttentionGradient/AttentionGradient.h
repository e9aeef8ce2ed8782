#pragma once

#include <cstdint>

#include "Compute/Arithmetic.h"
#include "Kernels/Bidirectional/Bidirectional.h"
#include "Kernels/Queues.h"

namespace keel::kernels {

/// Whose gradients a pass makes: the queries', or the keys' and the values'. A pass holds some rows of its own side,
/// and walks through the rows of the other side that they meet.
enum class Side : std::uint8_t { Queries, Keys };

KEEL_HOST_DEVICE constexpr Side otherThan(Side side) {
    return side == Side::Queries ? Side::Keys : Side::Queries;
}

/// One head's columns of a matrix.
struct HeadColumns {
    const void* matrix;
    int width;
    int first;

    KEEL_HOST_DEVICE std::int64_t indexOf(std::int64_t row) const { return row * width + first; }
};

/// The gradient of attention with no cache. For each query and each key that it sees,
///
///     weight = exp(scale * q.k + bias - logSumExp)       dv += weight * dy
///     dScore = weight * (dy.v - delta)                   dq += scale * dScore * k
///     delta  = dy.y                                      dk += scale * dScore * q
///
/// A soft cap also multiplies dScore by the slope of its tanh. A sink has a weight too, and for it dy.v is zero.
///
/// Each side works out the weights for itself. That takes seven products instead of five, but each sum has one owner,
/// so results repeat with no order to keep among threads, and no memory for partial sums.
struct AttentionGradientProblem {
    BidirectionalProblem forward;  ///< With the y and the logSumExp that it made.
    const void* dy = nullptr;      ///< Its padding rows are not read.
    void* dqkv = nullptr;          ///< Its padding rows are zeros.
    int biasShares = 0;
    float* dBias = nullptr;   ///< [biasShares, 2 * biasReach + 1, heads], for the caller to add up. It may be null.
    float* dSinks = nullptr;  ///< [heads], or null.

    float* deltas = nullptr;           ///< Scratch, shaped like logSumExp.
    std::uint32_t* tickets = nullptr;  ///< Scratch for CUDA: a counter of jobs for each side.

    /// What the sums for dq and dk are multiplied by.
    KEEL_HOST_DEVICE float productScale() const {
        return forward.tanhScale != 0 ? forward.scale * forward.tanhScale : forward.scale;
    }

    /// The heads and the reach of a side's rows. Its addresses and widths mean nothing.
    BidirectionalProblem walkOf(Side side) const {
        BidirectionalProblem walk = forward;
        if (side == Side::Queries) return walk;
        walk.heads = forward.kvHeads;
        walk.keysBefore = forward.keysAfter;
        walk.keysAfter = forward.keysBefore;
        return walk;
    }

    /// A head meets a run of the other side's heads.
    KEEL_HOST_DEVICE int headsMet(Side side) const { return side == Side::Queries ? 1 : forward.group(); }
    KEEL_HOST_DEVICE int firstHeadMet(Side side, int head) const {
        return side == Side::Queries ? head / forward.group() : head * forward.group();
    }

    /// A side's factor of the scores: q or k.
    KEEL_HOST_DEVICE HeadColumns scoreFactor(Side side, int head) const {
        return {forward.qkv, forward.qkvWidth(),
                (side == Side::Queries ? head : forward.heads + head) * forward.headSize};
    }
    /// Its factor of the weights' gradients: dy or v.
    KEEL_HOST_DEVICE HeadColumns weightFactor(Side side, int head) const {
        if (side == Side::Queries) return {dy, forward.yWidth(), head * forward.headSize};
        return {forward.qkv, forward.qkvWidth(), (forward.heads + forward.kvHeads + head) * forward.headSize};
    }

    KEEL_HOST_DEVICE std::int64_t dBiasIndex(std::int64_t share, int biasRow, int head) const {
        return (share * (2 * forward.biasReach + 1) + biasRow) * forward.heads + head;
    }
};

void launch(const CudaQueue& queue, const AttentionGradientProblem& problem);
void launch(ThreadPool& threads, const AttentionGradientProblem& problem);

}  // namespace keel::kernels
