#pragma once

#include <cmath>
#include <cstdint>

#include "Compute/Arithmetic.h"
#include "Compute/Tensor.h"
#include "Kernels/Queues.h"

namespace keel::kernels {

/// Of keys and of values. A head's state then fits the registers of one block.
inline constexpr int maxDeltaHeadSize = 128;
inline constexpr int maxDeltaTaps = 4;
inline constexpr int maxDeltaChannels = 3 * maxDeltaHeadSize;
inline constexpr float unitLengthEpsilon = 1e-6F;

KEEL_HOST_DEVICE inline float logistic(float x) {
    return 1 / (1 + std::exp(-x));
}

/// What a row does to one head's state. The default leaves it alone.
struct DeltaGates {
    float strength = 0;
    float logDecay = 0;

    KEEL_HOST_DEVICE static DeltaGates from(float strength, float step, float logRate, float stepBias) {
        constexpr float linearFrom = 20;
        const float x = step + stepBias;
        return {logistic(strength), -std::exp(logRate) * (x > linearFrom ? x : std::log1p(std::exp(x)))};
    }

    /// One that is too small to matter is zero, because the subnormals that it would leave are slow on a CPU.
    KEEL_HOST_DEVICE float decay() const {
        constexpr float lowest = -50;
        return logDecay < lowest ? 0 : std::exp(logDecay);
    }
};

/// Gated DeltaNet. With q, k and v after their convolution and SiLU, and q and k at unit length, a row does this to the
/// state S of each value head:
///
///     S *= decay
///     S += k * strength * (v - k.S)
///     y = rmsNorm(q.S / sqrt(keySize)) * gain * silu(z)
///
/// A value head's channels are its q, its k and its v, in that order. Each head keeps their last inputs itself, even
/// where it shares q and k, so that no head's store can race with another's load.
///
/// A padding row gives zeros and stores nothing. Within a sequence it is a row of zeros that leaves S alone.
struct DeltaNetProblem {
    DType type = DType::F32;
    int rows = 0;
    int sequences = 0;
    int keyHeads = 0;
    int valueHeads = 0;
    int keySize = 0;
    int valueSize = 0;
    int taps = 0;
    float normEpsilon = 0;
    std::int32_t slots = 0;

    const void* qkvz = nullptr;
    const void* rates = nullptr;        ///< [rows, 2, valueHeads]
    const void* filters = nullptr;      ///< [convolvedWidth, taps]
    const float* logRates = nullptr;    ///< [valueHeads]
    const float* stepBiases = nullptr;  ///< [valueHeads]
    const void* gain = nullptr;         ///< [valueSize]
    /// [sequences + 1]. Rows past the last are padding. If it is null, row s is the one row of sequence s.
    const std::int32_t* offsets = nullptr;

    // All null if no state is kept.

    const std::int32_t* positions = nullptr;
    const std::int32_t* loads = nullptr;
    const std::int32_t* stores = nullptr;
    float* states = nullptr;    ///< [slots, valueHeads, stateFloats], in an order that each device chooses.
    void* histories = nullptr;  ///< [slots, valueHeads, taps - 1, channels], oldest first.

    void* y = nullptr;  ///< [rows, valueHeads, valueSize]

    // Only for CUDA. See Chunks.h.

    int mostRecurrentRows = INT32_MAX;  ///< Longer sequences take chunks.
    void* chunks = nullptr;             ///< Scratch for them.

    KEEL_HOST_DEVICE int group() const { return valueHeads / keyHeads; }
    KEEL_HOST_DEVICE int channels() const { return 2 * keySize + valueSize; }
    KEEL_HOST_DEVICE int yWidth() const { return valueHeads * valueSize; }
    KEEL_HOST_DEVICE int convolvedWidth() const { return 2 * keyHeads * keySize + yWidth(); }
    KEEL_HOST_DEVICE int width() const { return convolvedWidth() + yWidth(); }
    KEEL_HOST_DEVICE float queryScale() const { return 1 / std::sqrt(static_cast<float>(keySize)); }

    /// Where a head's channel is in a row of qkvz.
    KEEL_HOST_DEVICE int columnOf(int head, int channel) const {
        if (channel >= 2 * keySize) return 2 * (keyHeads - 1) * keySize + head * valueSize + channel;
        return (head / group() + (channel < keySize ? 0 : keyHeads - 1)) * keySize + channel;
    }
    KEEL_HOST_DEVICE std::int64_t inputIndex(int row, int column) const { return std::int64_t{row} * width() + column; }
    KEEL_HOST_DEVICE std::int64_t gateIndex(int row, int head) const {
        return inputIndex(row, convolvedWidth() + head * valueSize);
    }
    /// Of the strength. The step of the decay is valueHeads further on.
    KEEL_HOST_DEVICE std::int64_t rateIndex(int row, int head) const {
        return std::int64_t{row} * 2 * valueHeads + head;
    }
    KEEL_HOST_DEVICE std::int64_t yIndex(int row, int head) const {
        return (std::int64_t{row} * valueHeads + head) * valueSize;
    }

    /// Whole packs of 16 bytes.
    KEEL_HOST_DEVICE int paddedKeySize() const { return (keySize + 3) / 4 * 4; }
    KEEL_HOST_DEVICE int stateFloats() const { return valueSize * paddedKeySize(); }
    KEEL_HOST_DEVICE float* stateOf(std::int32_t slot, int head) const {
        return states + (std::int64_t{slot} * valueHeads + head) * stateFloats();
    }
    KEEL_HOST_DEVICE std::int64_t historyIndex(std::int32_t slot, int head) const {
        return (std::int64_t{slot} * valueHeads + head) * (taps - 1) * channels();
    }

    /// Bounded by the rows, so that a bad offset causes no access out of bounds.
    KEEL_HOST_DEVICE int offsetOf(int sequence) const {
        const std::int32_t offset = offsets != nullptr ? offsets[sequence] : sequence;
        return offset < 0 ? 0 : offset < rows ? offset : rows;
    }
    /// The last sequence that starts at this row or before it.
    KEEL_HOST_DEVICE int sequenceAt(int row) const {
        int low = 0;
        for (int high = sequences; high - low > 1;) {
            const int middle = low + (high - low) / 2;
            (offsetOf(middle) <= row ? low : high) = middle;
        }
        return low;
    }
    KEEL_HOST_DEVICE bool isLive(int row) const { return positions == nullptr || positions[row] >= 0; }
    /// These two are negative for no slot.
    KEEL_HOST_DEVICE std::int32_t loadOf(int sequence) const {
        return loads != nullptr && loads[sequence] < slots ? loads[sequence] : -1;
    }
    KEEL_HOST_DEVICE std::int32_t storeOf(int row) const {
        if (stores == nullptr) return -1;
        const std::int32_t slot = stores[row];
        const bool isPadding = !isLive(row);
        return isPadding || slot >= slots ? -1 : slot;
    }
};

void launch(const CudaQueue& queue, const DeltaNetProblem& problem);
void launch(ThreadPool& threads, const DeltaNetProblem& problem);

}  // namespace keel::kernels
