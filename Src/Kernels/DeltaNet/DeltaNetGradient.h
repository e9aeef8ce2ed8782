#pragma once

#include <cmath>
#include <cstdint>

#include "Kernels/DeltaNet/Chunks.h"

namespace keel::kernels {

/// What the sweeps of Sweeps.h keep of one value head in one row.
struct SweptRow {
    using Vector = float[maxDeltaHeadSize];

    alignas(16) Vector query;  ///< This and the key are at unit length.
    Vector key;
    Vector value;  ///< Then its gradient.
    Vector error;  ///< v - k.S
    Vector dRead;  ///< Of q.S
    union {
        Vector earlierRead;  ///< The part of q.S that earlier rows wrote.
        Vector dKey;
    };
    float overLengths[2];
    float strength;
    float decay;
    float overlap;   ///< q.k
    float readTerm;  ///< dRead . earlierRead
};

/// The gradient of Gated DeltaNet on whole sequences. It runs the rule again, so the forward pass saves nothing, and it
/// keeps a state only for each tile of rows.
///
/// The rule gives the gradients of each head's channels, of z, of the strengths and of the log decays: by sweeps, a row
/// at a time, or on CUDA in bf16 by chunks. Edges.h then takes them back through the convolution and the decay.
struct DeltaNetGradientProblem {
    DeltaNetProblem forward;   ///< With no state. Its y is scratch, for chunks alone.
    const void* dy = nullptr;  ///< Its padding rows are not read.
    void* dqkvz = nullptr;     ///< The padding rows of both are zeros.
    void* dRates = nullptr;

    // For the caller to add up.

    float* filterParts = nullptr;    ///< [tiles, convolvedWidth, taps]
    float* logRateParts = nullptr;   ///< [rows, valueHeads]. At first, the gradients of the log decays.
    float* stepBiasParts = nullptr;  ///< [rows, valueHeads]
    float* gainParts = nullptr;      ///< [tiles for chunks or else sequences, valueHeads, valueSize]

    // Scratch.

    void* dChannels = nullptr;     ///< [rows, valueHeads, channels], after SiLU.
    SweptRow* swept = nullptr;     ///< For sweeps: [rows, valueHeads]
    float* checkpoints = nullptr;  ///< For sweeps: [tiles, valueHeads, keySize, valueSize], S after each tile.
    ChunkRecords records;          ///< For chunks.

    KEEL_HOST_DEVICE std::int64_t headIndex(int row, int head) const {
        return std::int64_t{row} * forward.valueHeads + head;
    }
};

/// The slope of SiLU.
KEEL_HOST_DEVICE inline float siluSlope(float x, float sigmoid) {
    return sigmoid * (1 + x * (1 - sigmoid));
}

void launch(const CudaQueue& queue, const DeltaNetGradientProblem& problem);
void launch(ThreadPool& threads, const DeltaNetGradientProblem& problem);

/// The rule's part of that, by chunks.
void chunkGradient(const CudaQueue& queue, const DeltaNetGradientProblem& problem);
/// Its last step, which gives the gradients of q, k and the gates.
void tileGradient(const CudaQueue& queue, const DeltaNetGradientProblem& problem);

}  // namespace keel::kernels
